"""What a mixture of experts computes, and the scale of its rounding errors.

An expert's weights may come with only their first rows, which then repeat. So do the results of those rows, and each is
worked out once.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpubench.ops.activation import value_and_slope
from gpubench.ops.hard import Arrays

if TYPE_CHECKING:
    from gpubench.ops.moe import Moe

# Beside a rounding to e4m3, what the others count for: twice a rounding to bfloat16.
_BESIDE_FP8 = 2.0**-3
# Of a token's largest hidden value. One that is smaller may be subnormal in e4m3, and errs as one of this size does.
_LEAST_NORMAL_FP8 = 2.0**-13


class _Layer(NamedTuple):
    w: np.ndarray
    b: np.ndarray | None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.w.T if self.b is None else x @ self.w.T + self.b

    def squared(self) -> "_Layer":
        return _Layer(self.w**2, None if self.b is None else self.b**2)


def cycled(values: np.ndarray, count: int, axis: int = 0, first: int = 0) -> np.ndarray:
    """So many indices of an axis whose values repeat."""
    if first + count <= values.shape[axis]:
        return values[(*[slice(None)] * axis, slice(first, first + count))]
    return np.take(values, np.arange(first, first + count) % values.shape[axis], axis)


def _layer(op: "Moe", inputs: Arrays, side: str, expert: int) -> _Layer:
    w = inputs[f"w_{side}"][expert]
    if matrix := op.quantised.get(side):
        own, block = {name: inputs[name][expert] for name in matrix.names}, matrix.format.block_units
        codes, scales = matrix.names[:2]
        rows = min(matrix.units, math.lcm(len(w), block * len(own[scales]))) if len(own[scales]) > 1 else len(w)
        own |= {codes: cycled(w, rows), scales: cycled(own[scales], -(-rows // block))}
        w = matrix.dequantised(own, inputs["x"].dtype)
    return _Layer(w, cycled(inputs[f"b_{side}"][expert], len(w)) if op.bias else None)


def _routed(op: "Moe", inputs: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray, _Layer, _Layer]]:
    """For each chosen expert, its tokens, a column of their shares, and its two layers."""
    choices, shares = inputs["choices"].reshape(-1), inputs["shares"].reshape(-1, 1)
    order = np.argsort(choices, kind="stable")
    experts, starts = np.unique(choices[order], return_index=True)
    for expert, pairs in zip(experts, np.split(order, starts[1:]), strict=True):
        yield pairs // op.active, shares[pairs], _layer(op, inputs, "up", expert), _layer(op, inputs, "down", expert)


def _halves(op: "Moe", projected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the function is applied to, and what its value is multiplied by."""
    gate = cycled(projected, min(op.units, projected.shape[1]), 1)
    return gate, cycled(projected, gate.shape[1], 1, op.units) if op.gated else np.ones_like(gate)


def _summed(op: "Moe", like: np.ndarray, parts: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """From the experts' parts of some tokens to all of y."""
    total = None
    for tokens, part in parts:
        total = np.zeros((like.size // op.features, part.shape[1]), like.dtype) if total is None else total
        total[tokens] = total[tokens] + part
    assert total is not None
    return cycled(total, op.features, 1).reshape(like.shape)


def output(op: "Moe", inputs: Arrays) -> np.ndarray:
    x = inputs["x"].reshape(-1, op.features)

    def parts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for tokens, shares, up, down in _routed(op, inputs):
            gate, other = _halves(op, up(x[tokens]))
            hidden = value_and_slope(op.function, gate)[0] * other
            yield tokens, shares * down(cycled(hidden, op.units, 1))

    return _summed(op, inputs["x"], parts())


def magnitude(op: "Moe", inputs: Arrays) -> np.ndarray:
    """The root of the sum of the squares of all that is rounded on the way, each as much as it counts in y.

    Rounding errors add up at random. The plain sum of thousands of hidden values would dwarf y itself. Right kernels
    get tanh as a difference of numbers near 1.
    """
    x = inputs["x"].reshape(-1, op.features)
    in_sum = 1 + min(op.active, 8) / 4  # an expert's result is rounded again as part of a token's running sum

    def parts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for tokens, shares, up, down in _routed(op, inputs):
            projected = up(x[tokens])
            gate, other = _halves(op, projected)
            in_gate, in_other = _halves(op, projected**2 + up.squared()(x[tokens] ** 2))
            value = value_and_slope(op.function, gate)[0]
            hidden = cycled(value * other, op.units, 1)
            in_value = in_gate + (1 if op.function == "tanh" else value**2)  # no function's slope is far over 1
            in_hidden = in_value * other**2 + value**2 * in_other
            squares = in_sum * down(hidden) ** 2 + down.squared()(cycled(in_hidden, op.units, 1))
            if op.quantises_activations:
                least = _LEAST_NORMAL_FP8 * np.abs(hidden).max(1, keepdims=True)
                squares = _BESIDE_FP8**2 * squares + (hidden**2 + least**2) @ (down.w**2).T
            yield tokens, shares**2 * squares

    return np.sqrt(_summed(op, inputs["x"], parts()))
