"""softmax(q k^T / sqrt(head size)) v, with tensors as [batch, head, step, head size].

The queries are the last of the keys' positions: query i is at position i + keys - steps.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops import attention_data
from gpubench.ops.bounds import FLOAT16_LEAST_NORMAL, ROUNDOFF, Bounds
from gpubench.ops.fields import Count, Switch
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Sequences
from gpubench.ops.op import Arrays, Ports, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped
from gpubench.threads import spans

_LIMIT = 2.0  # of q and k, which spreads the scores enough for a wrong scale to show
_BLOCK_SCORES = 1 << 18  # that the reference holds at once
# A score's error grows with |q| |k|. Magnitudes count it in units of this, and the bound allows for one unit.
_SCORE_UNIT = 32
_MOST_GROWTH = 32  # of an output's magnitude with its scores. Past this, all zeros would pass in bfloat16


class _Block(NamedTuple):
    """Some queries of one head, with the keys that any of them sees."""

    queries: tuple[int, int, slice]
    keys: tuple[int, int, slice]
    shares: np.ndarray  # [query, key]
    lse: np.ndarray  # [query, 1]: the logarithm of the softmax's divisor


class Attention(Shaped):
    name: ClassVar[str] = "attention"
    is_product: ClassVar[bool] = True
    is_exact: ClassVar[bool] = False
    ports: ClassVar[Ports] = Ports(input="q", input_gradient="dq")

    input: Sequences
    heads: Count
    kv_heads: Count | None = None
    keys: Count | None = None
    causal: Switch = False
    window: Count | None = None  # a query sees the keys that are fewer than this many positions away

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.features % self.heads:
            raise ValueError(f"heads: {self.heads} does not divide the {self.features} features")
        if self.heads % self.key_heads:
            raise ValueError(f"kv_heads: {self.key_heads} does not divide the {self.heads} heads")
        if (self.causal or self.window) and self.key_count < self.steps:
            why = "causal" if self.causal else "windowed"
            raise ValueError(
                f"keys: {self.key_count} are fewer than the {self.steps} {why} queries, so some would see none"
            )
        return self

    @property
    def steps(self) -> int:
        return self.input.steps

    @property
    def key_count(self) -> int:
        return self.keys or self.steps

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def group(self) -> int:
        """The heads that share keys."""
        return self.heads // self.key_heads

    @property
    def head_size(self) -> int:
        return self.features // self.heads

    @property
    def reach(self) -> tuple[int, int]:
        """How many positions before its own, and after, a query sees."""
        farthest = min(self.window or math.inf, self.key_count + self.steps) - 1
        return int(farthest), 0 if self.causal else int(farthest)

    def seen_by(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each query's first key, and the one after its last."""
        positions, (before, after) = queries + self.key_count - self.steps, self.reach
        return np.maximum(positions - before, 0), np.minimum(positions + after + 1, self.key_count)

    @property
    def pairs(self) -> int:
        """How many pairs of a query and a key the mask allows, in one head."""

        def hidden(farthest: int) -> int:
            """The pairs that one side of the mask hides: `farthest` for the end query, one fewer for each next."""
            count = min(max(farthest, 0), self.steps)
            return count * (2 * farthest - count + 1) // 2

        before, after = self.reach
        return self.steps * self.key_count - hidden(self.key_count - 1 - before) - hidden(self.steps - 1 - after)

    def tensors(self) -> dict[str, Tensor]:
        y = Tensor((self.batch, self.heads, self.steps, self.head_size), axes=("batch", "head", "step", "feature"))
        v = Tensor(
            (self.batch, self.key_heads, self.key_count, self.head_size), axes=("batch", "head", "key", "feature")
        )
        return (
            {"q": replace(y, limit=_LIMIT), "k": replace(v, limit=_LIMIT)}
            | dict.fromkeys(("y", "dy", "dq"), y)
            | dict.fromkeys(("v", "dk", "dv"), v)
            | {"lse": Tensor(y.shape[:3], always_float32=True, internal=True, axes=y.axes[:3])}
        )

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("q", "k", "v") if pass_ == "forward" else ("q", "k", "v", "y", "lse", "dy")

    def read_share(self, pass_: str, name: str) -> float | None:
        return min(1, (self.steps + self.reach[0]) / self.key_count) if name in ("k", "v") else None

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y", "lse") if pass_ == "forward" else ("dq", "dk", "dv")

    def flops(self, pass_: str) -> int:
        return (4 if pass_ == "forward" else 10) * self.batch * self.features * self.pairs

    def terms(self, pass_: str) -> int:
        return self.key_count if pass_ == "forward" else max(self.key_count, self.steps * self.group)

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return "batch", "head"

    def resized(self, axis: str, length: int) -> Self:
        """A row of the heads is one head of keys, with the queries that share it."""
        if axis != "head":
            return self.with_batch(length)
        heads = length * self.group
        source = self.input.of(heads * self.head_size)
        return self.model_copy(update={"input": source, "heads": heads, "kv_heads": length})

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """A fused kernel rounds the softmax's shares to its dtype, and in the backward pass their gradients too."""
        in_a_score = (
            _SCORE_UNIT * 0.75 * math.sqrt(self.head_size)
        )  # its sum need not cancel, so errors walk at its size
        worst = ROUNDOFF * (128 + in_a_score + math.sqrt(self.terms(pass_)) + roundings) * (64 if inexact else 1)
        return Bounds(worst + precision.operand_roundoff * (1 if pass_ == "forward" else 3) * (2 if inexact else 1))

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return attention_data.hard_sets(self, pass_, precision)

    def _blocks(self, inputs: Arrays) -> Iterator[_Block]:
        rows = spans(self.steps, min(max(_BLOCK_SCORES // self.key_count, 64), 256))
        for span in rows:
            first, end = self.seen_by(np.arange(span.start, span.stop)[:, None])
            columns = np.arange(first.min(), end.max())
            hidden = (columns < first) | (columns >= end)
            for sample, head in np.ndindex(self.batch, self.heads):
                queries, keys = (sample, head, span), (sample, head // self.group, slice(first.min(), end.max()))
                scores = (inputs["q"][queries] * self.head_size**-0.5) @ inputs["k"][keys].T
                scores[hidden] = -np.inf
                if "lse" in inputs:
                    lse = inputs["lse"][queries][:, None]
                    yield _Block(queries, keys, np.exp(scores - lse, out=scores), lse)
                    continue
                peak = scores.max(1, keepdims=True)
                total = np.exp(scores - peak, out=scores).sum(1, keepdims=True)
                yield _Block(queries, keys, np.divide(scores, total, out=scores), peak + np.log(total))

    def _zeros(self, pass_: str, inputs: Arrays) -> Arrays:
        return {name: np.zeros(self.tensors()[name].shape, inputs["q"].dtype) for name in self.writes(pass_)}

    def _add_gradients(self, outputs: Arrays, block: _Block, inputs: Arrays, slopes: np.ndarray) -> None:
        """`slopes` are the gradients of the block's shares, less their weighted mean."""
        of_scores = block.shares * slopes * self.head_size**-0.5
        outputs["dq"][block.queries] = of_scores @ inputs["k"][block.keys]
        outputs["dk"][block.keys] += of_scores.T @ inputs["q"][block.queries]
        outputs["dv"][block.keys] += block.shares.T @ inputs["dy"][block.queries]

    @staticmethod
    def _slopes(block: _Block, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        dy = inputs["dy"][block.queries]
        return dy @ inputs["v"][block.keys].T, (dy * inputs["y"][block.queries]).sum(1, keepdims=True)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        outputs = self._zeros(pass_, inputs)
        for block in self._blocks(inputs):
            if pass_ == "forward":
                outputs["y"][block.queries] = block.shares @ inputs["v"][block.keys]
                outputs["lse"][block.queries] = block.lse[:, 0]
            else:
                self._add_gradients(outputs, block, inputs, np.subtract(*self._slopes(block, inputs)))
        return outputs

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        outputs, sizes = self._zeros(pass_, inputs), {name: np.abs(values) for name, values in inputs.items()}
        norms = {name: np.linalg.norm(inputs[name], axis=-1) for name in inputs.keys() & {"q", "k", "v", "dy"}}
        for block in self._blocks(inputs):
            scores = norms["q"][block.queries][:, None] * norms["k"][block.keys].max() * self.head_size**-0.5
            growth = 1 + scores / _SCORE_UNIT
            block = block._replace(shares=(block.shares + FLOAT16_LEAST_NORMAL) * np.minimum(growth, _MOST_GROWTH))
            if pass_ == "forward":
                outputs["y"][block.queries] = block.shares @ sizes["v"][block.keys]
                outputs["lse"][block.queries] = growth[:, 0]
            else:
                typical = norms["dy"][block.queries][:, None] * norms["v"][block.keys].max() * self.head_size**-0.5
                self._add_gradients(outputs, block, sizes, sum(map(np.abs, self._slopes(block, inputs))) + typical)
        return outputs
