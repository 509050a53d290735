"""A case's shape in a few characters, from what its result stores."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from gpubench.ops.quantised import DEFAULT_GROUP, FORMATS

_LEGEND = "A shape's 3x3/2 is a window and its stride, a\u2192b the features in and out, and @ the image or steps."
_NAMED = ("function", "direction", "side", "megabytes", "ranks")


def _window(shape: Mapping[str, Any]) -> str:
    high, wide = shape.get("stride") or (1, 1)
    stride = "" if high == wide == 1 else f"/{high}" if high == wide else f"/{high}x{wide}"
    return "x".join(map(str, shape["kernel"])) + stride


def _heads(shape: Mapping[str, Any], features: Any, where: str) -> list[str]:
    heads = f"{shape['heads']}/{shape['kv_heads']}" if shape.get("kv_heads") else shape["heads"]
    size, lengths = features // shape["heads"], shape.get("key_lengths")
    values = f"\u2192{shape['value_size']}" if shape.get("value_size", size) != size else ""
    ends = sorted({*(lengths.values() if isinstance(lengths, Mapping) else lengths or [shape.get("keys")])})
    keys = f"{ends[0]}-{ends[-1]}" if len(ends) > 1 else ends[0]
    return [
        f"{heads} heads of {size}{values}",
        f"{where}x{keys}" if keys else where,
        "latent" if shape.get("shared_values") else "",
        *(f"{word} {shape[name]:g}" for name, word in (("page", "page"), ("softcap", "cap")) if shape.get(name)),
        "sinks" if shape.get("sinks") else "",
    ]


def _weights(shape: Mapping[str, Any]) -> str:
    if (weights := str(shape.get("weights"))) not in FORMATS:
        return ""
    return weights if shape.get("group", DEFAULT_GROUP) == DEFAULT_GROUP else f"{weights} in groups of {shape['group']}"


def _parts(op: str, shape: Mapping[str, Any]) -> list[str]:
    if op == "matmul":
        count = f"{shape['count']} of" if shape.get("count", 1) > 1 else ""
        return [count, *(f"{name}={shape[name]}" for name in "mnk")]
    source = shape.get("input") or {}
    features = next((source[name] for name in ("channels", "features", "vocabulary") if source.get(name)), "")
    steps = f"@{source['steps']}" if "steps" in source else ""
    where = f"@{source['height']}x{source['width']}" if "height" in source else steps
    if op in ("attention", "cache_write"):
        return _heads(shape, features, where)
    if op == "moe":
        skew = f"skew {shape['skew']:g}" if shape.get("skew") else ""
        return [f"{shape['active']} of {shape['experts']} experts", f"{features}\u2192{shape['units']}", where, skew]
    if op == "dense" and "height" in source:
        features, where = features * source["height"] * source["width"], ""
    outputs, groups = shape.get("filters") or shape.get("units"), shape.get("groups", 1)
    grouping = "" if groups == 1 else "depthwise" if groups == features and outputs else f"{groups} groups"
    given = {name: shape[name] for name in _NAMED if shape.get(name, "forward") != "forward"}
    named = [f"{name}={value}" if isinstance(value, int) else value for name, value in given.items()]
    residual = "with residual" if shape.get("residual") is True else ""
    sizes = f"{features}\u2192{outputs}" if outputs else str(features)
    return [_window(shape) if "kernel" in shape else "", sizes, where, grouping, *named, residual]


def shape_text(op: str, shape: Mapping[str, Any]) -> str:
    try:
        return " ".join(filter(None, [*_parts(op, shape), _weights(shape)]))
    except (KeyError, TypeError, ValueError):  # a plugin's op may give these names other meanings
        return ""


def shape_legend(frame: pd.DataFrame) -> list[str]:
    return [_LEGEND] if any("input" in shape for shape in frame["shape"]) else []
