"""Reads a PyTorch module as a graph, by running it once on its example inputs under a dispatch mode."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from gpubench.backends.torch.modules import Model, load_model, tensors_in
from gpubench.importers.found import Found
from gpubench.importers.fusion import fuse, share_keys
from gpubench.importers.graph import Node, Value
from gpubench.importers.probing import ARITHMETIC
from gpubench.importers.torch_layers import MAKERS, RECURRENT, AtenCall, read_mask, recurrent_layers
from gpubench.ops import Attention

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_PRODUCT = re.compile(r"mm(?![a-z])|matmul|linear(?!\dd)|conv(?!ert)|attention|lstm|gru|rnn|^(mv|addmv)$")
_KINDS = {
    **dict.fromkeys(("clone", "_to_copy"), "copy"),
    **dict.fromkeys(("where", "masked_fill"), "where"),
    **dict.fromkeys(("clamp", "hardtanh"), "clip"),
    **{name: name for name in (*ARITHMETIC, "cat", "expand", "dropout", "isnan") if name != "mean"},
    "_unsafe_view": "view",
}


class _Tracer(TorchDispatchMode):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.places = [""]  # the modules that are running
        self._values = WeakIdKeyDictionary()
        for tensor in model.inputs:
            self.value(tensor).is_data = True
        self.batch = next((len(tensor) for tensor in model.inputs if tensor.ndim), 1)

    def value(self, tensor: Any) -> Value:
        if tensor not in self._values:
            self._values[tensor] = Value(tuple(tensor.shape), _DTYPES.get(tensor.dtype), tensor.element_size())
            if tensor.ndim == 0 and tensor.is_floating_point() and not tensor.is_meta:
                self._values[tensor].scalar = tensor.item()
        return self._values[tensor]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if name not in (*MAKERS, *RECURRENT, *_KINDS) and not name.startswith("upsample"):
            with self:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        began = time.perf_counter()
        result = function(*args, **kwargs)
        seconds, schema = time.perf_counter() - began, function._schema.arguments
        arguments = {one.name: one.default_value for one in schema} | dict(
            zip((one.name for one in schema), args, strict=False)
        )
        is_free = function.is_view or (result is (args or [None])[0] and not function._schema.is_mutable)
        for count, tensor in enumerate(tensors_in(result)):
            node = self._node(name, arguments | kwargs, tensor, is_free or count > 0)
            node.seconds = 0 if count else seconds
        return result

    def _node(self, name: str, arguments: dict[str, Any], result: Any, is_free: bool) -> Node:
        kind = _KINDS.get(name, "other") if name == "expand" or not is_free else "view"
        tensors = tensors_in(arguments)
        inputs = [self.value(tensor) for tensor in tensors]
        if kind in ARITHMETIC:
            given = [
                one for key, one in arguments.items() if key != "alpha" and isinstance(one, torch.Tensor | int | float)
            ]
            inputs = [self.value(one) if isinstance(one, torch.Tensor) else Value((), scalar=one) for one in given]
        if kind in ("add", "where") and result.ndim > 2:
            for tensor in (one for one in tensors if one.shape[-2:] == result.shape[-2:] and one.numel()):
                self.value(tensor).mask = read_mask(tensor)
        self._values.pop(result, None)
        output = self.value(result)
        output.is_data = any(one.is_data for one in inputs)
        output.scalar = None if output.is_data else output.scalar
        node = Node(kind if inputs else "other", name, self.places[-1], inputs, output)
        self.nodes.append(node)
        if kind != "view" and output.is_data:
            self._classify(node, arguments)
        return node

    def _classify(self, node: Node, arguments: dict[str, Any]) -> None:
        name, dims = node.label, arguments.get("dim")
        is_last = (dims if isinstance(dims, list) else [dims]) in ([-1], [len(node.inputs[0].shape or ()) - 1])
        if name in ("_softmax", "_safe_softmax", "mean") and is_last:
            node.kind = name.rpartition("_")[2]
        elif arguments.get("approximate") == "tanh":
            node.kind = "gelu_tanh"
        elif name in (*MAKERS, *RECURRENT):
            self._as_layers(node, AtenCall(name, arguments, self.batch, lambda tensor: self.value(tensor).is_data))
        if node.op is None and _PRODUCT.search(name):
            weights = next((one for one in node.inputs[1:] if one.shape and len(one.shape) > 1), None)
            node.product_flops = (
                2 * node.output.size * weights.size // weights.shape[0] if weights and weights.shape else 0
            )

    def _as_layers(self, node: Node, call: AtenCall) -> None:
        try:
            if not node.output.dtype:
                raise ValueError("in another dtype")
            *earlier, node.op = recurrent_layers(call) if call.name in RECURRENT else [MAKERS[call.name](call)]
        except ValueError as reason:
            node.label += f" ({reason})" if str(reason) else ""
            return
        self.nodes[-1:-1] = [
            Node("layer", node.label, node.name, [], Value(None, node.output.dtype), op) for op in earlier
        ]
        node.kind = "matmul" if node.op.stands_alone else "layer"
        if isinstance(node.op, Attention):
            share_keys(node, *node.inputs[1:3])


@contextmanager
def _following(module: Any, places: list[str]) -> Iterator[None]:
    """Keeps the running modules' names in `places`, and PyTorch's transformer layers from running as one operator."""

    def leave(*_: Any) -> None:
        places.pop()

    with ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for name, part in module.named_modules():
            undo.enter_context(part.register_forward_pre_hook(lambda *_, name=name: places.append(name)))
            undo.enter_context(part.register_forward_hook(leave))
        yield


def trace(model: Model) -> tuple[list[Node], int]:
    """Its nodes, and its batch. In inference mode, operators such as linear reach the tracer whole."""
    tracer = _Tracer(model)
    with _following(model.module, tracer.places), torch.inference_mode(), tracer:
        results = tensors_in(model())
    for tensor in results:
        tracer.value(tensor).is_result = True
    return tracer.nodes, tracer.batch


def read_module(source: str, trains: bool | None = None) -> Found:
    """Traces a module into layers: by default a training step if it is in training mode, else its forward pass."""
    found = Found(is_model=True)
    try:
        model = load_model(source)
        nodes, batch = trace(model)
    except ValueError:
        raise
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        raise ValueError(f"running it raised {type(error).__name__}: {error}") from None
    if trains is None:
        trains = model.trains
        how = (
            "call .eval() on it, or pass --mode inference, for the forward pass alone"
            if trains
            else "--mode training gives a training step"
        )
        found.notes.append(f"This is {'a training step' if trains else 'its forward pass'}; {how}.")
    fuse(nodes, batch, found, None if trains else ("forward",))
    return found
