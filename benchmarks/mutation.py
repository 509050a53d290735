"""Derives faulty kernels from an op's reference, by rules that know no op.

Some go along the named axes of its inputs, and some misread packed bytes. The others change one step of its arithmetic,
which they find by tracing it.
"""

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpubench.ops
from gpubench.ops import Arrays, Case

_OPS = str(Path(gpubench.ops.__file__).parent)
_TILE = 64

Place = tuple[tuple[str, int, int], ...]  # of a NumPy call: each caller's name, line and instruction
# From a call and its operands to the result that it gives instead.
Change = Callable[[Callable[..., Any], list[Any], dict[str, Any]], Any]


@dataclass(frozen=True)
class Mutant:
    rule: str
    where: str
    run: Callable[[Arrays], Arrays]


def mutants_of(case: Case, inputs: Arrays) -> list[Mutant]:
    return [*_along_axes(case), *_of_codes(case), *_of_steps(case, inputs)]


def _indices(length: int, seed: str) -> list[int]:
    """The first, the last, the edge of a tile, and any."""
    return sorted({0, length - 1, length // 2 // _TILE * _TILE, random.Random(seed).randrange(length)})


def _drop(values: np.ndarray, index: int, other: int) -> None:
    values[index] = 0


def _repeat(values: np.ndarray, index: int, other: int) -> None:
    values[index] = values[other]


def _swap(values: np.ndarray, index: int, other: int) -> None:
    values[[index, other]] = values[[other, index]]


def _along_axes(case: Case) -> Iterator[Mutant]:
    for name in case.op.reads(case.pass_):
        tensor = case.inputs[name]
        shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.code.per_byte) if tensor.code else tensor.shape
        for axis, length in zip(tensor.axes, shape, strict=True) if not tensor.is_integer else ():
            for index in _indices(length, name + axis) if length > 1 else ():
                for rule, edit in (("drop", _drop), ("repeat", _repeat), ("swap", _swap)):
                    where, run = f"{name}, {axis} {index} of {length}", partial(_edited, case, name, axis, index, edit)
                    yield Mutant(f"{rule} an index", where, partial(run, False))
                    if any(axis in output.axes for output in case.outputs.values()):
                        yield Mutant(f"{rule} an index", f"{where}, but only in the sums of others", partial(run, True))


def _edited(
    case: Case, name: str, axis: str, index: int, edit: Callable[..., None], spares_itself: bool, inputs: Arrays
) -> Arrays:
    """With `spares_itself`, the outputs at that index stay right, and the fault shows only through a sum."""
    other, tensor = abs(index - 1), case.inputs[name]
    values = tensor.code.decode(inputs[name]) if tensor.code else inputs[name].copy()
    edit(np.moveaxis(values, tensor.axes.index(axis), 0), index, other)
    outputs = case.op.reference(case.pass_, inputs | {name: tensor.code.encode(values) if tensor.code else values})
    right = case.op.reference(case.pass_, inputs) if spares_itself else {}
    for key, output in case.outputs.items() if spares_itself else ():
        if axis in output.axes and output.shape[place := output.axes.index(axis)] > max(index, other):
            own: Any = (*[slice(None)] * place, [index, other])
            outputs[key][own] = right[key][own]
    return outputs


def _of_codes(case: Case) -> Iterator[Mutant]:
    """Faults in unpacking bytes: in all of a tensor's, or in those at one place of every row."""
    for name, tensor in case.inputs.items():
        if not tensor.code:
            continue
        edits: dict[str, Callable[[Any], Any]] = {
            f"bit {bit} lost": partial(np.bitwise_and, 255 ^ 1 << bit) for bit in range(8)
        }
        if tensor.code.per_byte == 2:
            edits["nibbles swapped"] = lambda stored: stored << 4 | stored >> 4
            edits["the low nibble twice"] = lambda stored: (stored & 15) * 17
        for how, edit in edits.items():
            yield Mutant("misread a code", f"{name}, {how}", partial(_misread, case, name, slice(None), edit))
            for index in _indices(tensor.shape[-1], name + how)[1:] if "nibble" in how else ():
                where = f"{name}, {how} in byte {index} of {tensor.shape[-1]}"
                yield Mutant("misread a code", where, partial(_misread, case, name, index, edit))


def _misread(case: Case, name: str, at: int | slice, edit: Callable[[Any], Any], inputs: Arrays) -> Arrays:
    stored = inputs[name].copy()
    stored[..., at] = edit(stored[..., at])
    return case.op.reference(case.pass_, inputs | {name: stored})


def _traced(
    case: Case, inputs: Arrays, at_call: Callable[[Place, str, Callable[..., Any], list[Any], dict[str, Any]], Any]
) -> Arrays:
    """Runs the reference with every NumPy ufunc on its values made by `at_call`."""

    class Traced(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            if isinstance(options.get("where"), Traced):
                options["where"] = np.asarray(options["where"])
            plain = [np.asarray(one) if isinstance(one, Traced) else one for one in operands]
            result = at_call(_place(), f"{ufunc.__name__}.{method}", getattr(ufunc, method), plain, options)
            return result.view(Traced) if isinstance(result, np.ndarray) and result.dtype.kind == "f" else result

    traced = {name: values.view(Traced) if values.dtype.kind == "f" else values for name, values in inputs.items()}
    return {name: np.asarray(values) for name, values in case.op.reference(case.pass_, traced).items()}


def _place() -> Place:
    callers, frame = [], sys._getframe(2)
    while frame.f_code.co_name != "_traced" and frame.f_back:
        if frame.f_code.co_filename.startswith(_OPS):
            callers.append((frame.f_code.co_name, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return tuple(callers)


def _over_a_part(part: str, call: Callable[..., Any], operands: list[Any], options: dict[str, Any]) -> Any:
    """The terms are those of a reduction's first axis, or a matrix product's depth."""
    axis = -1 if len(operands) == 2 else np.ravel(options.get("axis") or 0)[-1]
    terms = np.moveaxis(operands[0].copy(), axis, 0)
    length = len(terms)
    left_out = {
        "first": 0,
        "last": -1,
        "any": random.Random(length).randrange(length),
        "second half": slice(length // 2, None),
    }
    terms[left_out[part]] = 0
    return call(np.moveaxis(terms, 0, axis), *operands[1:], **options)


def _of_another_row(rows: str, call: Callable[..., Any], operands: list[Any], options: dict[str, Any]) -> Any:
    result = np.array(call(*operands, **options))
    flat = result.reshape(-1)
    if rows == "every row the first's":
        flat[:] = flat[0]
    elif len(flat) > 1:
        flat[-1] = flat[-2]
    return flat.reshape(result.shape)


def _without_a_term(side: int, call: Callable[..., Any], operands: list[Any], options: dict[str, Any]) -> Any:
    return call(*(np.zeros_like(one) if place == side else one for place, one in enumerate(operands)), **options)


_PARTS = {f"without its {part}": partial(_over_a_part, part) for part in ("first", "last", "any", "second half")}
_ROWS = {rows: partial(_of_another_row, rows) for rows in ("every row the first's", "the last row its neighbour's")}
_TERMS = {f"without its {side} term": partial(_without_a_term, place) for place, side in enumerate(("left", "right"))}
_RULES: dict[str, dict[str, dict[str, Any]]] = {
    "add.reduce": {"reduce over a part": _PARTS, "another row's statistic": _ROWS},
    "maximum.reduce": {"another row's statistic": _ROWS},
    "matmul.__call__": {"reduce over a part": _PARTS},
    "add.__call__": {"drop a term": _TERMS},
    "subtract.__call__": {"drop a term": _TERMS},
}


def _of_steps(case: Case, inputs: Arrays) -> Iterator[Mutant]:
    steps: dict[Place, str] = {}

    def note(place: Place, kind: str, call: Callable[..., Any], operands: list[Any], options: dict[str, Any]) -> Any:
        steps[place] = kind if kind in _RULES else steps.get(place, kind)
        return call(*operands, **options)

    _traced(case, inputs, note)
    for place, kind in steps.items():
        for rule, changes in _RULES.get(kind, {}).items():
            for how, change in changes.items():
                callers = " in ".join(f"{name}:{line}" for name, line, _ in place)
                where = f"{kind.removesuffix('.__call__')} in {callers}, {how}"
                yield Mutant(rule, where, partial(_changed, case, (place, kind), change))


def _changed(case: Case, step: tuple[Place, str], change: Change, inputs: Arrays) -> Arrays:
    def at_call(place: Place, kind: str, call: Callable[..., Any], operands: list[Any], options: dict[str, Any]) -> Any:
        return change(call, operands, options) if (place, kind) == step else call(*operands, **options)

    return _traced(case, inputs, at_call)
