"""Loads a user's PyTorch module, which runs their code, and launches it as one kernel."""

import copy
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from gpubench.backends import Launch, Tile
from gpubench.backends.torch.graphs import Results
from gpubench.backends.torch.state import Snapshot, reachable
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.errors import Refusal

_FORM = "it must return (module, example_inputs), where the inputs are a tensor, a tuple or a dict of keywords"


class Model(NamedTuple):
    module: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    trains: bool

    def __call__(self) -> Any:
        return self.module(*self.arguments, **self.keywords)

    @property
    def inputs(self) -> list[Any]:
        """With those inside an object such as a cache."""
        return _tensors_under((self.arguments, self.keywords))

    @property
    def learning(self) -> list[Any]:
        """The tensors in which a backward pass leaves a gradient."""
        return [one for one in (*self.module.parameters(), *self.inputs) if one.requires_grad and one.is_leaf]

    def on(self, device: Any) -> "Model":
        """Its inputs are cut off from any graph that made them, which a backward pass could go through only once."""
        foreign = [one for one in self.inputs if one.device != device or not one.is_leaf]
        moved = {id(one): one.detach().to(device).requires_grad_(one.requires_grad) for one in foreign}
        inputs = self.arguments, self.keywords
        inputs = copy.deepcopy(inputs, moved | {id(self.module): self.module}) if moved else inputs
        return Model(self.module.to(device), *inputs, self.trains)


def _tensors_under(root: Any) -> list[Any]:
    return [one for one in reachable(root) if isinstance(one, torch.Tensor)]


def results_in(returned: Any) -> list[Any]:
    """The tensors that a module returned. One inside an object, such as a cache, counts only if there is no other."""
    return [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, torch.Tensor)] or _tensors_under(returned)


def learning_from(returned: Any) -> list[Any]:
    """The results that a backward pass starts from: the one called loss, or else all that need a gradient."""
    loss = returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None)
    return [one for one in results_in(returned if loss is None else loss) if one.requires_grad]


@contextmanager
def gradients_aside(learning: list[Any]) -> Iterator[None]:
    """A backward pass inside starts with no gradients, and leaves none. Only `backward` runs every checkpoint."""
    held = [one.grad for one in learning]
    for one in learning:
        one.grad = None
    try:
        yield
    finally:
        for one, gradient in zip(learning, held, strict=True):
            one.grad = gradient


def load_model(source: str) -> Model:
    """From FILE.pt2, or FILE.py:FUNCTION. ValueError if it gives no model."""
    if source.lower().endswith(".pt2"):
        program = torch.export.load(source)
        if not program.example_inputs:
            raise Refusal("it was saved without its example inputs")
        return Model(program.module(), program.example_inputs[0], program.example_inputs[1], False)
    file, _, name = source.rpartition(":")
    sys.path.append(str(Path(file).resolve().parent))
    build = runpy.run_path(file, run_name="gpubench_model").get(name)
    if not callable(build):
        raise Refusal(f"it has no function called '{name}'")
    built = build()
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], torch.nn.Module)):
        raise Refusal(f"{name}() gave {type(built).__name__}, but {_FORM}")
    module, inputs = built
    if isinstance(inputs, Mapping):
        model = Model(module, (), dict(inputs), module.training)
    else:
        model = Model(module, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, module.training)
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        with torch.no_grad():
            model()  # which is how a lazy module finishes building itself
    return model


class ModuleKernel(TorchKernel):
    """A whole module, under the settings that its layers run with. Its case is any one of them."""

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        raise NotImplementedError("a module brings its own inputs")

    def launch_of(self, source: str, trains: bool) -> tuple[Launch, list[Any]]:
        """The launch, and a list that holds its latest results. A launch ends by undoing what it changed."""
        model = load_model(source)
        self._configure()  # after the user's file, which may set flags of its own
        with self._in_place():
            model = model.on(torch.device(self.device.label))
        learning, arriving = model.learning if trains else [], list[Any]()

        def run() -> tuple[Any, ...]:
            with gradients_aside(learning), torch.set_grad_enabled(trains):
                returned = model()
                if ends := learning_from(returned) if trains else []:
                    arriving[:] = arriving or [torch.rand_like(one) / one.numel() for one in ends]
                    torch.autograd.backward(ends, arriving)
            return tuple(one.detach() for one in results_in(returned))

        with self._in_place():
            before = Snapshot(model)
            run()
            undo = before.undoing()
            undo()

        def step() -> tuple[Any, ...]:
            returned = run()
            undo()
            return returned

        results = Results()
        return self._launch(step, results), results.tensors
