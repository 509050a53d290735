"""Builds the graph of a step from its calls. Every call is kept, whatever it depends on and whoever reads it."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from gpubench.importers.graph import Backward, Gap, Node, Value, Weight, as_rows
from gpubench.importers.masks import Mask, MaskReader
from gpubench.importers.probing import ARITHMETIC
from gpubench.importers.pytorch.calls import Call, memory_of
from gpubench.importers.pytorch.layers import MAKERS, RECURRENT, AtenCall, backward_passes, recurrent_layers
from gpubench.importers.pytorch.masks import mask_in
from gpubench.importers.pytorch.meta import MetaDevice
from gpubench.ops import Dense
from gpubench.suite.schema import validate

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_ATTENTION_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_KINDS = {
    **dict.fromkeys(("clone", "_to_copy", "copy"), "copy"),
    **dict.fromkeys(("where", "masked_fill"), "where"),
    **dict.fromkeys(("clamp", "hardtanh", "maximum"), "clip"),
    **dict.fromkeys(("max", "amax"), "max"),
    **dict.fromkeys(_EMPTY, "shape"),
    **{name: name for name in (*ARITHMETIC, "cat", "dropout", "isnan", "topk") if name != "mean"},
    "scaled_dot_product_attention": "attention",
    **{f"_scaled_dot_product_{kernel}": "attention" for kernel in _ATTENTION_KERNELS},
    "_grouped_mm": "grouped",
}
# The operators that the graph wants as one call, though PyTorch may run them as several.
WHOLE = (*MAKERS, *RECURRENT, "scaled_dot_product_attention", "dropout")
_PACKED = {"_weight_int4pack_mm": "int4", "_weight_int8pack_mm": "int8"}  # by how their names start


class Recording:
    def __init__(self, module: Any, inputs: list[Any], batch: int, meta: MetaDevice | None) -> None:
        self.nodes: list[Node] = []
        self.place = ""  # the name of the module that is running
        self.is_in_backward = False
        self._batch, self._meta = batch, meta
        self._values = WeakIdKeyDictionary()  # for a tensor: its value, and its memory's last write at that time
        self._writes = WeakIdKeyDictionary()  # for memory: the value that was last written to it
        self._parameters = {id(memory_of(one)): tuple(one.shape) for one in reversed([*module.parameters()])}
        for tensor in inputs:
            self.value(tensor).is_data = True

    def value(self, tensor: Any) -> Value:
        """The tensor as it is now. If its memory has been written through another tensor, it follows from that."""
        held, seen_write = self._values.get(tensor, (None, None))
        last_write = self._writes.get(memory_of(tensor))
        if held and last_write is seen_write:
            return held
        value = self._new_value(tensor)
        if last_write:
            sources = [one for one in (held, last_write) if one]
            value.is_data = any(one.is_data for one in sources)
            self.nodes.append(Node("alias", "alias", self.place, sources, value))
        return value

    def add(self, call: Call) -> Node | None:
        """The node of the call's first output, if it has one. Any others come free with that."""
        if not call.outputs:
            return self.add_unknown(call.name) if call.is_unknown else None
        kind = "expand" if call.name == "expand" else "view" if call.is_view else _KINDS.get(call.name, "other")
        inputs = self._operands(call, kind)
        if kind not in ("view", "expand", "shape") and self._reads_what_nothing_wrote(call):
            self.add_unknown("a kernel that is no PyTorch operator")
        output = self._output(call.outputs[0], inputs, call.is_view)
        output.weight = inputs[0].weight if call.name == "_to_copy" else output.weight
        node = self._append(kind if inputs or kind == "shape" else "other", call.name, inputs, output)
        node.counted, node.seconds = None if call.is_unknown else call.counted, call.seconds
        node.backward = Backward(backward_passes(call)) if call.recorded else None
        if not call.is_view and inputs and (output.size or call.is_unknown):
            self._classify(node, call)
        for tensor in call.outputs[1:]:
            sources = inputs if call.is_view else [output]
            other = self._output(tensor, sources, call.is_view)
            self._append("view" if call.is_view else "shape", call.name, sources, other)
        return node

    def add_unknown(self, what: str) -> Node:
        node = self._append("other", what, [], Value(None))
        node.product_flops = 0
        return node

    def _append(self, kind: str, label: str, inputs: list[Value], output: Value) -> Node:
        self.nodes.append(Node(kind, label, self.place, inputs, output, is_in_backward=self.is_in_backward))
        return self.nodes[-1]

    def _new_value(self, tensor: Any) -> Value:
        value, memory = Value(tuple(tensor.shape), _DTYPES.get(tensor.dtype), tensor.element_size()), memory_of(tensor)
        if id(memory) in self._parameters and memory is not tensor:
            value.weight = Weight(id(memory), tensor.storage_offset(), value.size, self._parameters[id(memory)])
        self._values[tensor] = value, self._writes.get(memory)
        return value

    def _output(self, tensor: Any, inputs: list[Value], is_view: bool) -> Value:
        value = self._new_value(tensor)
        value.is_data = any(one.is_data for one in inputs)
        if not is_view:
            self._writes[memory_of(tensor)], self._values[tensor] = value, (value, value)
        return value

    def _operands(self, call: Call, kind: str) -> list[Value]:
        """Arithmetic has its plain numbers among them. A tensor that only lends its shape is not."""
        if kind not in ARITHMETIC:
            read = call.inputs[1:] if call.only_borrows_a_shape or call.name == "copy" else call.inputs
            return [self.value(tensor) for tensor in read]
        given = [one for name, one in call.arguments.items() if name not in ("alpha", "out")]
        return [self._operand(one) for one in given if isinstance(one, torch.Tensor | int | float)]

    def _operand(self, given: Any) -> Value:
        if not isinstance(given, torch.Tensor):
            return Value((), scalar=given)
        value = self.value(given)
        if not (given.ndim or given.is_meta or value.is_data) and given.is_floating_point():
            value.scalar = given.item()
        return value

    def _reads_what_nothing_wrote(self, call: Call) -> bool:
        """So it looks when an extension or a Triton kernel fills a tensor that was made empty."""
        if call.only_borrows_a_shape or call.is_unknown:
            return False
        read = (one for one in call.inputs if one.numel() and not any(one is other for other in call.outputs))
        writes = (self._writes.get(memory_of(tensor)) for tensor in read)
        return any(write and write.producer.label in _EMPTY for write in writes)

    def _classify(self, node: Node, call: Call) -> None:
        dims = call.arguments.get("dim")
        is_last = (dims if isinstance(dims, list) else [dims]) in ([-1], [len(node.inputs[0].shape or ()) - 1])
        if call.counted or call.is_unknown:
            # Constants whose product sums nothing, as positions by frequencies, are a table that is being made.
            is_table = not node.output.is_data and call.counted == 2 * node.output.size and not call.recorded
            if is_table and not any(one.weight for one in node.inputs):
                node.become_gap(Gap(f"{call.name} (an outer product)", call.counted, node.moved_bytes, False), [])
                return
            node.product_flops, node.output.is_data = 0 if call.is_unknown else call.counted, True
        if call.name in ("_softmax", "_safe_softmax", "mean") and is_last:
            node.kind = call.name.rpartition("_")[2]
        elif call.arguments.get("approximate") == "tanh":
            node.kind = "gelu_tanh"
        elif call.name in (*MAKERS, *RECURRENT) and (node.output.is_data or call.name == "embedding"):
            self._as_layers(node, call)
        elif packing := next((name for start, name in _PACKED.items() if call.name.startswith(start)), None):
            self._as_packed(node, call, packing)
        node.output.mask = self._mask_reader(node, call)

    def _as_layers(self, node: Node, call: Call) -> None:
        known = {id(tensor): value for tensor, value in zip(call.inputs, node.inputs, strict=True)}
        given = AtenCall(call, self._batch, lambda tensor: known[id(tensor)].is_data)
        try:
            if not node.output.dtype:
                raise ValueError("in another dtype")
            if any(tensor.layout != torch.strided for tensor in call.inputs):
                raise ValueError("sparse")
            *stacked, node.op = recurrent_layers(given) if call.name in RECURRENT else [MAKERS[call.name](given)]
        except ValueError as reason:
            node.label += f" ({reason})" if str(reason) else ""
            return
        node.kind, node.stacked = "matmul" if node.op.stands_alone else "layer", tuple(stacked)
        node.output.is_data = True

    def _as_packed(self, node: Node, call: Call, packing: str) -> None:
        fields = as_rows(tuple(call.inputs[0].shape), self._batch) | {"units": call.result.shape[-1], "bias": False}
        fields |= {"weights": packing, "group": call.arguments.get("qGroupSize", call.inputs[0].shape[-1])}
        try:
            node.become(validate(Dense, fields), [])
        except ValueError as reason:
            node.label += f" ({reason})"

    def _mask_reader(self, node: Node, call: Call) -> MaskReader | None:
        """A mask is read where it has been applied, so it does not matter how, nor which way round it was written."""
        if node.kind == "attention":
            return self._attention_mask(call)
        scores = call.outputs[0]
        if scores.ndim < 2 or not scores.is_floating_point() or scores.layout != torch.strided:
            return None
        if call.name == "baddbmm" and not call["beta"]:
            return lambda plane: Mask()
        if call.name == "baddbmm" or node.kind in ("add", "sub", "where"):
            return self._reader(call["self"] if call.name == "baddbmm" else scores, tuple(scores.shape[-2:]))
        return None

    def _attention_mask(self, call: Call) -> MaskReader | None:
        queries, keys = call["query"].shape[-2], call["key"].shape[-2]
        if not call["is_causal"]:
            given = call.arguments.get("attn_mask", call.arguments.get("attn_bias"))
            return None if given is None else self._reader(given, (queries, keys))
        # All but the GPU's flash kernel line the first query up with the first key, so later keys are never seen.
        seen = keys if call.name.endswith("flash_attention") else queries
        return lambda plane: Mask(causal=True, keys=seen) if queries <= keys else Mask(is_exact=False)

    def _reader(self, tensor: Any, own_plane: tuple[int, ...]) -> MaskReader:
        """Real values are read now, while they exist. Those on the meta device wait until they are wanted."""
        with _disable_current_modes():
            mask = None if tensor.is_meta else mask_in(tensor, own_plane)
        later = self._meta.mask_reader(tensor) if self._meta and tensor.is_meta else None

        def read(plane: tuple[int, ...]) -> Mask | None:
            if plane != own_plane:
                return None
            return later(plane) if later else mask

        return read
