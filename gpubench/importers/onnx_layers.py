"""The ONNX nodes that are layers as they stand."""

import math
from typing import Any

import numpy as np

from gpubench.importers.attention import note_doubts
from gpubench.importers.found import OTHER_CELL, Found
from gpubench.importers.graph import as_attention, as_image, as_rows
from gpubench.importers.onnx_masks import Masks
from gpubench.importers.onnx_shapes import Shapes, attributes
from gpubench.ops import (
    OPS,
    Attention,
    AvgPool,
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    Embedding,
    GroupNorm,
    Image,
    LayerNorm,
    Lrn,
    Matmul,
    MaxPool,
    Op,
    RmsNorm,
    Rotary,
    Sequences,
)
from gpubench.suite.schema import validate

_USUAL_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


class Mismatch(Exception):
    """A node's input does not fit its weights, so some shape before it cannot be trusted."""


class NoLayer(Exception):
    """A node has no layer, for this reason if one needs saying."""


def _planar(values: Any, fill: int) -> list[int]:
    """A one-dimensional window or image is one row."""
    if len(values) not in (1, 2):
        raise NoLayer(f"{len(values)}D")
    return [fill, *values][-2:]


def _window(settings: dict[str, Any], image: Image, kernel: Any) -> dict[str, Any]:
    axes = len(kernel)
    kernel, stride, dilation = (
        _planar(v, 1) for v in (kernel, settings.get("strides", [1]), settings.get("dilations", [1]))
    )
    pads, mode = settings.get("pads", [0] * 2 * axes), settings.get("auto_pad", "NOTSET")
    padding = [list(sides) for sides in zip(_planar(pads[:axes], 0), _planar(pads[axes:], 0), strict=True)]
    for axis, size in enumerate(image.shape[1:] if mode.startswith("SAME") else ()):
        outputs, span = math.ceil(size / stride[axis]), (kernel[axis] - 1) * dilation[axis] + 1
        total = max((outputs - 1) * stride[axis] + span - size, 0)
        less, more = total // 2, total - total // 2
        padding[axis] = [less, more] if mode == "SAME_UPPER" else [more, less]
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": 0 if mode == "VALID" else padding}


def _require_fit(given: int, taken: int, what: str) -> None:
    if given != taken:
        raise Mismatch(f"gets {given:,} {what}, but its weights take {taken:,}")


def _shortest(value: float) -> float:
    """ONNX keeps a number in float32."""
    return float(str(np.float32(value)))


def _has_pytorchs_cell(node: Any, settings: dict[str, Any]) -> bool:
    usual = _USUAL_ACTIVATIONS[node.op_type]
    activations = [name.decode(errors="replace").lower() for name in settings.get("activations", ())]
    has_extras = "clip" in settings or settings.get("input_forget") or any(node.input[7:])  # the last is peepholes
    resets_first = node.op_type == "GRU" and not settings.get("linear_before_reset")
    return activations in ([], usual, 2 * usual) and not (has_extras or resets_first)


class Layers:
    def __init__(self, shapes: Shapes, masks: Masks, data: set[str], batch: int, found: Found) -> None:
        """`data` are the values that depend on the model's input. Any notes go to `found`."""
        self._shapes, self._masks, self._from_data, self._batch, self._found = shapes, masks, data, batch, found
        self._makers = {
            "Conv": self._conv,
            "ConvTranspose": self._transposed,
            "Gemm": self._gemm,
            "MatMul": self._matmul,
            "LRN": self._lrn,
            "ReduceMean": self._mean,
            "Gather": self._embedding,
            "Attention": self._attention,
            "RotaryEmbedding": self._rotary,
            **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), self._row_norm),
            **dict.fromkeys(("BatchNormalization", "GroupNormalization", "InstanceNormalization"), self._channel_norm),
            **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), self._pool),
            **dict.fromkeys(("LSTM", "GRU", "RNN"), self._recurrent),
        }

    def has(self, node: Any) -> bool:
        return node.op_type in self._makers and node.domain in ("", "ai.onnx")

    def op_of(self, node: Any) -> Op:
        try:
            return self._makers[node.op_type](node, attributes(node))
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise NoLayer(str(error) if isinstance(error, ValueError) else "malformed") from None

    def _shape(self, name: str) -> tuple[int, ...]:
        if (shape := self._shapes.of(name)) is None:
            raise NoLayer("shape unknown")
        return shape

    def _image(self, node: Any) -> dict[str, Any]:
        batch, channels, *extents = self._shape(node.input[0])
        height, width = _planar(extents, 1)
        return {"batch": batch, "input": validate(Image, {"channels": channels, "height": height, "width": width})}

    def _conv(self, node: Any, settings: dict[str, Any]) -> Op:
        fields, (filters, channels, *kernel) = self._image(node), self._shape(node.input[1])
        _require_fit(fields["input"].channels, channels * settings.get("group", 1), "channels")
        fields |= _window(settings, fields["input"], kernel) | {"filters": filters, "groups": settings.get("group", 1)}
        return validate(Conv, fields | {"bias": any(node.input[2:])})

    def _transposed(self, node: Any, settings: dict[str, Any]) -> Op:
        if "output_shape" in settings or settings.get("auto_pad", "NOTSET").startswith("SAME"):
            raise NoLayer("padding not spelt out")
        fields, (channels, filters, *kernel) = self._image(node), self._shape(node.input[1])
        _require_fit(fields["input"].channels, channels, "channels")
        groups, extra = settings.get("group", 1), _planar(settings.get("output_padding", [0]), 0)
        fields |= _window(settings, fields["input"], kernel) | {"filters": filters * groups, "groups": groups}
        return validate(ConvTranspose, fields | {"output_padding": extra, "bias": any(node.input[2:])})

    def _embedding(self, node: Any, settings: dict[str, Any]) -> Op:
        table, tokens = (self._shapes.of(name) or () for name in node.input)
        if node.input[0] in self._from_data or len(table) != 2 or not tokens or settings.get("axis"):
            raise NoLayer
        rows = as_rows((*tokens, 1), self._batch, has_steps=True)
        source = validate(Sequences, {"steps": rows["input"].steps, "vocabulary": table[0]})
        return validate(Embedding, rows | {"input": source, "units": table[1]})

    def _row_norm(self, node: Any, settings: dict[str, Any]) -> Op:
        shape, axis = self._shape(node.input[0]), settings.get("axis", -1)
        fields = as_rows((*shape[:axis], math.prod(shape[axis:])), self._batch)
        fields["eps"] = _shortest(settings.get("epsilon", 1e-5))
        is_centred = node.op_type == "LayerNormalization"
        return validate(LayerNorm, fields | {"bias": any(node.input[2:])}) if is_centred else validate(RmsNorm, fields)

    def _channel_norm(self, node: Any, settings: dict[str, Any]) -> Op:
        shape = self._shape(node.input[0])
        eps = {"eps": _shortest(settings.get("epsilon", 1e-5))}
        if node.op_type == "BatchNormalization":
            return validate(BatchNorm, as_image(shape) | eps | {"training": bool(settings.get("training_mode"))})
        # PyTorch exports a group norm as an instance norm of the image with its groups as channels.
        image = self._shapes.before_reshape(node.input[0]) or shape
        image = image if image[0] == shape[0] and image[1] % shape[1] == 0 else shape
        return validate(GroupNorm, as_image(image) | eps | {"groups": settings.get("num_groups", shape[1])})

    def _heads_apart(self, name: str, heads: int | None) -> tuple[int, ...]:
        shape = self._shape(name)
        return (shape[0], heads, shape[1], shape[2] // heads) if heads and len(shape) == 3 else shape

    def _attention(self, node: Any, settings: dict[str, Any]) -> Op:
        q, k, v = (
            self._heads_apart(name, settings.get(f"{side}_num_heads"))
            for name, side in zip(node.input, ("q", "kv", "kv"), strict=False)
        )
        past_keys = self._shape(node.input[4])[2] if any(node.input[4:5]) else 0
        keys = past_keys + k[2]
        mask = self._masks.of_attention(node, (q[2], keys), past_keys)
        note_doubts(mask, self._found)
        fields = as_attention(q, (*k[:2], keys, k[3]), self._batch, mask)
        fields["value_size"] = None if v[-1] == q[-1] else v[-1]
        fields["softcap"] = _shortest(settings.get("softcap", 0)) or None
        return validate(Attention, fields)

    def _rotary(self, node: Any, settings: dict[str, Any]) -> Op:
        batch, heads, steps, size = self._heads_apart(node.input[0], settings.get("num_heads"))
        turned = settings.get("rotary_embedding_dim") or size
        return validate(Rotary, as_rows((batch, steps, heads * turned), batch) | {"heads": heads})

    def _pool(self, node: Any, settings: dict[str, Any]) -> Op:
        fields, kind = self._image(node), MaxPool if "Max" in node.op_type else AvgPool
        if node.op_type.startswith(("Global", "Reduce")):
            return validate(kind, fields | {"kernel": fields["input"].shape[1:]})
        window = _window(settings, fields["input"], settings["kernel_shape"])
        if window.pop("dilation") != [1, 1]:
            raise NoLayer("dilated")
        return validate(kind, fields | window | {"ceil_mode": bool(settings.get("ceil_mode"))})

    def _mean(self, node: Any, settings: dict[str, Any]) -> Op:
        axes = self._shapes.axes_of(node)
        if len(self._shapes.of(node.input[0]) or ()) != 4 or sorted(axis % 4 for axis in axes) != [2, 3]:
            raise NoLayer
        return self._pool(node, settings)

    def _lrn(self, node: Any, settings: dict[str, Any]) -> Op:
        names = {"alpha": "alpha", "beta": "beta", "bias": "k"}
        factors = {ours: _shortest(settings[theirs]) for theirs, ours in names.items() if theirs in settings}
        return validate(Lrn, self._image(node) | factors | {"size": settings["size"]})

    def _gemm(self, node: Any, settings: dict[str, Any]) -> Op:
        a, b = self._shape(node.input[0]), self._shape(node.input[1])
        flips = {"transpose_a": bool(settings.get("transA")), "transpose_b": bool(settings.get("transB"))}
        n, k = (b[0], math.prod(b[1:])) if flips["transpose_b"] else (b[-1], math.prod(b[:-1]))
        # An input of more axes is flattened: after its first by old exporters, and before its last by runtimes.
        features = a[0] if flips["transpose_a"] else k if k == a[-1] else math.prod(a[1:])
        _require_fit(features, k, "features")
        m = math.prod(a) // k
        if node.input[1] in self._from_data:
            return validate(Matmul, {"m": m, "n": n, "k": k, **flips})
        return validate(Dense, as_rows((m, k), self._batch) | {"units": n, "bias": any(node.input[2:])})

    def _matmul(self, node: Any, settings: dict[str, Any]) -> Op:
        a, b = (self._shape(name) for name in node.input)
        a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
        _require_fit(a[-1], b[-2], "features")
        if len(b) > 2 or node.input[1] in self._from_data:
            return validate(
                Matmul, {"m": a[-2], "n": b[-1], "k": a[-1], "count": math.prod(np.broadcast_shapes(a[:-2], b[:-2]))}
            )
        return validate(Dense, as_rows(a, self._batch) | {"units": b[1], "bias": False})

    def _recurrent(self, node: Any, settings: dict[str, Any]) -> Op:
        *lead, features = self._shape(node.input[0])
        steps, batch = lead[::-1] if settings.get("layout") else lead
        _require_fit(features, (self._shapes.of(node.input[1]) or (features,))[-1], "features")
        units = settings.get("hidden_size") or self._shape(node.input[2])[-1]
        source = validate(Sequences, {"steps": steps, "features": features})
        fields = {"input": source, "batch": batch, "units": units, "direction": settings.get("direction", "forward")}
        if not _has_pytorchs_cell(node, settings):
            self._found.note(OTHER_CELL)
        return validate(OPS[node.op_type.lower()], fields)
