"""Loads a user's PyTorch module, which runs their code, and launches it as one kernel."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from gpubench.backends import Launch, Tile
from gpubench.backends.torch.graphs import Results
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel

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
        return tensors_in((self.arguments, self.keywords))


def tensors_in(nested: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def load_model(source: str) -> Model:
    """From FILE.pt2, or FILE.py:FUNCTION. ValueError if it gives no model."""
    if source.lower().endswith(".pt2"):
        program = torch.export.load(source)
        if not program.example_inputs:
            raise ValueError("it was saved without its example inputs")
        return Model(program.module(), program.example_inputs[0], program.example_inputs[1], False)
    file, _, name = source.rpartition(":")
    sys.path.append(str(Path(file).resolve().parent))
    build = runpy.run_path(file, run_name="gpubench_model").get(name)
    if not callable(build):
        raise ValueError(f"it has no function called '{name}'")
    built = build()
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], torch.nn.Module)):
        raise ValueError(f"{name}() gave {type(built).__name__}, but {_FORM}")
    module, inputs = built
    if isinstance(inputs, Mapping):
        return Model(module, (), dict(inputs), module.training)
    return Model(module, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, module.training)


class ModuleKernel(TorchKernel):
    """A whole module, under the settings that its layers run with. Its case is any one of them."""

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        raise NotImplementedError("a module brings its own inputs")

    def launch_of(self, source: str, trains: bool) -> tuple[Launch, list[Any]]:
        """The launch, and a list that holds its latest results."""
        model = load_model(source)
        self._configure()  # after the user's file, which may set flags of its own
        with self._in_place():
            place = torch.device(self.device.label)
            moved = pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to(place), (model.arguments, model.keywords)
            )
            model = Model(model.module.to(place), moved[0], moved[1], trains)
        # A suite's first layer runs its gradient pass too.
        learning = [
            one.requires_grad_(trains) for one in (*model.module.parameters(), *model.inputs) if one.is_floating_point()
        ]
        arriving: list[Any] = []

        def step() -> tuple[Any, ...]:
            with torch.set_grad_enabled(trains):
                returned = tensors_in(model())
                if outputs := [one for one in returned if one.requires_grad]:
                    arriving[:] = arriving or [torch.rand_like(one) / one.numel() for one in outputs]
                    torch.autograd.grad(outputs, learning, arriving, allow_unused=True)
            return tuple(one.detach() for one in returned)

        results = Results()
        return self._launch(step, results), results.tensors
