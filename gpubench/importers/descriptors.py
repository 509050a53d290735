"""One problem in benchdnn's syntax, such as mb32ic3ih224oc64kh7sh2ph3n"conv1" or 128x64:64x32."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpubench.ops import Conv, Dense, Image, Matmul, Op, Vector
from gpubench.ops.window import Slide
from gpubench.suite.schema import validate

_ENTRY = re.compile(r"(g|mb|ic|oc|[iokspd][dhw])(-?[0-9]{1,10})_?")
_DIMENSIONS = r"[0-9]{1,10}(?:x[0-9]{1,10})+"
_MATRICES = re.compile(rf"({_DIMENSIONS}):({_DIMENSIONS})(?::{_DIMENSIONS})?_?(?:n(.*))?")
_DEFAULT_BATCH = 2


class Problem(NamedTuple):
    name: str
    op: Op
    repeat: int


def _numbers(descriptor: str) -> tuple[dict[str, int], str]:
    """Its entries, and its name."""
    numbers, at = {}, 0
    while entry := _ENTRY.match(descriptor, at):
        if entry[1] in numbers:
            raise ValueError(f"{entry[1]} is given twice")
        numbers[entry[1]], at = int(entry[2]), entry.end()
    if descriptor[at : at + 1] not in ("", "n"):
        raise ValueError(f"cannot read {descriptor[at:]!r:.60} as part of a descriptor")
    return numbers, descriptor[at + 1 :]


def _slide(numbers: dict[str, int], axis: str) -> Slide:
    """Either of the padding and the output's size follows from the other. benchdnn's dilation counts from 0."""
    for name in (f"i{axis}", f"k{axis}"):
        if name not in numbers:
            raise ValueError(f"{name} is missing")
    size, kernel, stride = numbers[f"i{axis}"], numbers[f"k{axis}"], numbers.get(f"s{axis}", 1)
    dilation, outputs = numbers.get(f"d{axis}", 0) + 1, numbers.get(f"o{axis}")
    if stride < 1:
        raise ValueError(f"s{axis} must be at least 1")
    total = (outputs - 1) * stride + (kernel - 1) * dilation + 1 - size if outputs else 0
    before = numbers.get(f"p{axis}", max(total, 0) // 2)
    for after in (before, max(total - before, 0)):
        slide = Slide(size, kernel, stride, before, after, dilation)
        if outputs not in (None, slide.outputs):
            continue
        if after > (kernel - 1) * dilation and after != numbers.get(f"p{axis}"):
            raise ValueError(
                f"o{axis}{outputs} would take a padding of {after}, in which whole windows lie. It looks like a "
                "transposed convolution, for benchdnn's deconv driver, which is not read"
            )
        return slide
    raise ValueError(f"o{axis}{outputs} does not follow from the input, kernel, stride and padding")


def _conv(numbers: dict[str, int]) -> Conv:
    for name in ("ic", "oc"):
        if name not in numbers:
            raise ValueError(f"{name} is missing")
    axes = {name[1] for name in numbers if name[1:] in ("h", "w")}
    down = Slide(1, 1, 1, 0, 0) if axes == {"w"} else _slide(numbers, "h")
    across = _slide(numbers, "w") if "w" in axes else down
    image = validate(Image, {"channels": numbers["ic"], "height": down.size, "width": across.size})
    fields = {name: [getattr(down, name), getattr(across, name)] for name in ("kernel", "stride", "dilation")}
    counts = {"batch": numbers.get("mb", _DEFAULT_BATCH), "filters": numbers["oc"], "groups": numbers.get("g", 1)}
    padding = [[slide.before, slide.after] for slide in (down, across)]
    return validate(Conv, {"input": image, **fields, **counts, "padding": padding, "bias": False})


def _named(name: str, op: Op) -> Problem:
    """A name may end in *N, for a problem that its network has N times."""
    name = name.replace('"', "")
    repeated = re.fullmatch(r"(.*)\*([1-9][0-9]{0,8})", name)
    name, repeat = (repeated[1], int(repeated[2])) if repeated else (name, 1)
    return Problem(name.rpartition(":")[2], op, repeat)


def _convolution(descriptor: str) -> Problem | None:
    """None for one in three dimensions."""
    numbers, name = _numbers(descriptor)
    return None if "id" in numbers else _named(name, _conv(numbers))


def _inner_product(descriptor: str) -> Problem:
    """Its input is flattened. A missing width copies the height, and a missing height the depth."""
    numbers, name = _numbers(descriptor)
    if stray := sorted(numbers.keys() - {"mb", "ic", "oc", "id", "ih", "iw"}):
        raise ValueError(f"{stray[0]} is no part of an inner product")
    if missing := sorted({"ic", "oc"} - numbers.keys()):
        raise ValueError(f"{missing[0]} is missing")
    depth = numbers.get("id", 1)
    height = numbers.get("ih", 1 if "iw" in numbers else depth)
    source = validate(Vector, {"features": numbers["ic"] * depth * height * numbers.get("iw", height)})
    fields = {"input": source, "batch": numbers.get("mb", _DEFAULT_BATCH), "units": numbers["oc"], "bias": False}
    return _named(name, validate(Dense, fields))


def _product(descriptor: str) -> Problem:
    if not (parts := _MATRICES.fullmatch(descriptor)):
        raise ValueError(f"cannot read {descriptor!r:.60} as two matrices, such as 128x64:64x32")
    a, b = ([int(size) for size in side.split("x")] for side in (parts[1], parts[2]))
    if a[-1] != b[-2]:
        raise ValueError(f"{parts[1]} has {a[-1]} columns, but {parts[2]} has {b[-2]} rows")
    count = math.prod(np.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2])))
    return _named(parts[3] or "", validate(Matmul, {"m": a[-2], "n": b[-1], "k": a[-1], "count": count}))


READERS: dict[str, Callable[[str], Problem | None]] = {"conv": _convolution, "ip": _inner_product, "matmul": _product}


def driver_of(word: str) -> str | None:
    """The driver whose problem this looks like, where a list names none."""
    if _MATRICES.fullmatch(word):
        return "matmul"
    entries = re.match(rf"(?:{_ENTRY.pattern}){{2,}}", word)
    names = {entry[1] for entry in _ENTRY.finditer(entries[0])} if entries else set()
    if re.match(r"(?:[lt][0-9]+|mb[0-9]+|_)+s[il]c[0-9]", word):
        return "rnn"
    if "ic" in names and "oc" not in names:
        return "pool" if any(name.startswith("k") for name in names) else "bnorm or lrn"
    return None if not names else "ip" if names <= {"mb", "ic", "oc", "id", "ih", "iw"} else "conv"
