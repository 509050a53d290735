"""softmax(q k^T / sqrt(head size)) v, with tensors as [batch, head, step, head size].

The queries are the last of their sequence's positions: query i is at position i + keys - steps.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from gpubench.ops import attention_data
from gpubench.ops.bounds import FLOAT16_LEAST_NORMAL, ROUNDOFF, Bounds
from gpubench.ops.fields import Count, Option, Real, Switch
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Sequences
from gpubench.ops.key_cache import KeyCache
from gpubench.ops.op import Arrays, Ports, Tensor
from gpubench.ops.precision import Precision
from gpubench.threads import spans

_LIMIT = 2.0  # of q, k and the sinks, which spreads the scores enough for a wrong scale to show
_BLOCK_SCORES = 1 << 18  # that the reference holds at once
# A score's error grows with |q| |k|. Magnitudes count it in units of this, and the bound allows for one unit.
_SCORE_UNIT = 32
_MOST_GROWTH = 32  # of an output's magnitude with its scores. Past this, all zeros would pass in bfloat16
_FORWARD_ONLY = ("key_lengths", "page", "sinks", "shared_values")


class _Block(NamedTuple):
    """Some queries of the heads that share keys, with the keys that any of them sees."""

    queries: tuple[int, np.ndarray, np.ndarray]
    keys: tuple[int, int, slice]
    k: np.ndarray
    v: np.ndarray
    shares: np.ndarray  # [query, key]
    lse: np.ndarray  # [query, 1]: the logarithm of the softmax's divisor
    flattening: np.ndarray | float  # the soft cap's slope at each score, for a backward pass


class Attention(KeyCache):
    name: ClassVar[str] = "attention"
    is_product: ClassVar[bool] = True
    is_exact: ClassVar[bool] = False
    ports: ClassVar[Ports] = Ports(input="q", input_gradient="dq")

    causal: Switch = False
    window: Count | None = None  # a query sees the keys that are fewer than this many positions away
    softcap: Annotated[Real, Field(ge=0.01, le=1000)] | None = None  # a score becomes softcap tanh(score / softcap)
    sinks: Option = None  # each head has a learnt score, which joins the softmax and has no value

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.causal or self.window:
            self._require_a_key_a_step(f"{'causal' if self.causal else 'windowed'} queries, so some would see none")
        return self

    @property
    def extras(self) -> tuple[str, ...]:
        given = tuple(name for name in (*_FORWARD_ONLY, "softcap") if getattr(self, name))
        return given if self.value_features == self.head_size else (*given, "value_size")

    @property
    def forward_only(self) -> str | None:
        return next((name for name in self.extras if name in _FORWARD_ONLY), None)

    @property
    def output(self) -> Sequences:
        return self.input.of(self.heads * self.value_features)

    @property
    def parameters(self) -> int:
        return self.heads if self.sinks else 0

    @property
    def pages_each(self) -> int:
        """A sequence's row of the table. A plain cache counts as one page a sequence."""
        return -(-self.key_count // self.page) if self.page else 1

    @property
    def room(self) -> int:
        """The keys for which a sequence has slots."""
        return self.pages_each * (self.page or self.key_count)

    @property
    def reach(self) -> tuple[int, int]:
        """How many positions before its own, and after, a query sees."""
        farthest = min(self.window or math.inf, self.key_count + self.steps) - 1
        return int(farthest), 0 if self.causal else int(farthest)

    def seen_by(self, queries: np.ndarray, keys: np.ndarray | int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each query's first key, and the one after its last, in a sequence of so many keys: by default the most."""
        keys = self.key_count if keys is None else keys
        positions, (before, after) = queries + keys - self.steps, self.reach
        return np.maximum(positions - before, 0), np.minimum(positions + after + 1, keys)

    @property
    def _sequences_by_keys(self) -> dict[int, int]:
        return Counter(self.key_counts.tolist()) if self.key_lengths else {self.key_count: self.batch}

    @property
    def _batch_pairs(self) -> int:
        def hidden(farthest: int) -> int:
            """The pairs that one side of the mask hides: `farthest` for the end query, one fewer for each next."""
            count = min(max(farthest, 0), self.steps)
            return count * (2 * farthest - count + 1) // 2

        before, after = self.reach
        return sum(
            sequences * (self.steps * keys - hidden(keys - 1 - before) - hidden(self.steps - 1 - after))
            for keys, sequences in self._sequences_by_keys.items()
        )

    @property
    def pairs(self) -> int:
        """How many pairs of a query and a key the mask allows, in one head of an average sequence."""
        return self._batch_pairs // self.batch

    @property
    def cached_elements(self) -> int:
        """What has to be kept from step to step, before rounding to pages. An engine drops keys behind a window."""
        most = self.steps + self.reach[0]
        keys = sum(min(keys, most) * sequences for keys, sequences in self._sequences_by_keys.items())
        return keys * self.token_elements if self.page or self.key_count > self.steps else 0

    def tensors(self) -> dict[str, Tensor]:
        rows, axes = (self.batch, self.heads, self.steps), ("batch", "head", "step")
        q = Tensor((*rows, self.head_size), axes=(*axes, "feature"))
        y = Tensor((*rows, self.value_features), axes=(*axes, self._value_axis))
        k, v = self._cache(self.batch * self.pages_each, self.page or self.key_count)
        k, v = (replace(one, looked_up=bool(self.page)) for one in (k, v))
        tensors = {"q": replace(q, limit=_LIMIT), "k": replace(k, limit=_LIMIT), "v": v, "y": y}
        tensors["lse"] = Tensor(rows, always_float32=True, internal=True, axes=axes)
        if not self.forward_only:
            return tensors | {"dy": y, "dq": q, "dk": k, "dv": v}
        tensors["sinks"] = Tensor((self.heads,), "bias", _LIMIT, axes=("head",))
        tensors["key_lengths"] = Tensor((self.batch,), "integers", axes=("batch",))
        tensors["table"] = Tensor((self.batch, self.pages_each), "integers", axes=("batch", "entry"))
        return {name: tensors[name] for name in (*self.reads("forward"), *self.writes("forward"))}

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ != "forward":
            return "q", "k", "v", "y", "lse", "dy"
        others = {"v": not self.shared_values, "table": self.page, "key_lengths": self.key_lengths, "sinks": self.sinks}
        return ("q", "k", *(name for name, is_read in others.items() if is_read))

    def read_share(self, pass_: str, name: str) -> float | None:
        if name not in ("k", "v"):
            return None
        most = self.steps + self.reach[0]
        seen = sum(min(keys, most) * sequences for keys, sequences in self._sequences_by_keys.items())
        return seen / (self.batch * self.room)

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y", "lse") if pass_ == "forward" else ("dq", "dk", "dv")

    def flops(self, pass_: str) -> int:
        of_keys, of_values = (1, 1) if pass_ == "forward" else (3, 2)
        return 2 * self.heads * self._batch_pairs * (of_keys * self.head_size + of_values * self.value_features)

    def terms(self, pass_: str) -> int:
        return self.key_count if pass_ == "forward" else max(self.key_count, self.steps * self.group)

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return "batch", "head"

    def integers(self) -> Arrays:
        lengths = {"key_lengths": self.key_counts} if self.key_lengths else {}
        return lengths | ({"table": self.shuffled_table(0)} if self.page else {})

    def shuffled_table(self, seed: int) -> np.ndarray:
        """Every page once. Those past a sequence's last key are there, and hold numbers that must not count."""
        pages = np.random.default_rng(seed).permutation(self.batch * self.pages_each)
        return pages.astype(np.int32).reshape(self.batch, -1)

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """A fused kernel rounds the softmax's shares to its dtype, and in the backward pass their gradients too."""
        # A score's sum need not cancel, so errors walk at its size.
        in_a_score = _SCORE_UNIT * 0.75 * math.sqrt(self.head_size)
        worst = ROUNDOFF * (128 + in_a_score + math.sqrt(self.terms(pass_)) + roundings) * (64 if inexact else 1)
        # A library may round the scores too. One that writes out a cap or sinks does so at each further step.
        times = (4 if self.softcap or self.sinks else 2) if inexact else 1
        return Bounds(worst + precision.operand_roundoff * (1 if pass_ == "forward" else 3) * times)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return attention_data.hard_sets(self, pass_, precision)

    def _in_order(self, inputs: Arrays, sample: int, head: int) -> tuple[np.ndarray, np.ndarray]:
        """One head's keys and values, each [key, feature]."""

        def rows(name: str) -> np.ndarray:
            found = inputs[name][inputs["table"][sample] if self.page else sample, head]
            return found.reshape(-1, found.shape[-1]).astype(inputs["q"].dtype, copy=False)

        k = rows("k")
        return k, k[:, : self.value_features] if self.shared_values else rows("v")

    def _blocks(self, inputs: Arrays) -> Iterator[_Block]:
        parts = spans(self.steps * self.group, min(max(_BLOCK_SCORES // self.key_count, 64), 256))
        for sample, head in np.ndindex(self.batch, self.key_heads):
            k, v = self._in_order(inputs, sample, head)
            count = int(inputs["key_lengths"][sample]) if self.key_lengths else None
            for part in parts:
                steps, members = np.divmod(np.arange(part.start, part.stop), self.group)
                first, end = self.seen_by(steps[:, None], count)
                queries, keys = (sample, head * self.group + members, steps), slice(first.min(), end.max())
                scores, flattening = (inputs["q"][queries] * self.head_size**-0.5) @ k[keys].T, 1.0
                if self.softcap:
                    scores = self.softcap * np.tanh(scores / self.softcap)
                    flattening = 1 - np.square(scores / self.softcap) if "dy" in inputs else 1.0
                columns = np.arange(keys.start, keys.stop)
                scores[(columns < first) | (columns >= end)] = -np.inf
                shares, lse = self._softmax(scores, inputs, queries)
                yield _Block(queries, (sample, head, keys), k[keys], v[keys], shares, lse, flattening)

    def _softmax(
        self, scores: np.ndarray, inputs: Arrays, queries: tuple[int, np.ndarray, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The shares, in the scores' place, and lse."""
        if "lse" in inputs:
            lse = inputs["lse"][queries][:, None]
            return np.exp(scores - lse, out=scores), lse
        peak, of_sinks = scores.max(1, keepdims=True), 0
        if self.sinks:
            sinks = inputs["sinks"][queries[1], None]
            peak = np.maximum(peak, sinks)
            of_sinks = np.exp(sinks - peak)
        total = np.exp(scores - peak, out=scores).sum(1, keepdims=True) + of_sinks
        return np.divide(scores, total, out=scores), peak + np.log(total)

    def _zeros(self, pass_: str, inputs: Arrays) -> Arrays:
        return {name: np.zeros(self.tensors()[name].shape, inputs["q"].dtype) for name in self.writes(pass_)}

    def _add_gradients(self, outputs: Arrays, block: _Block, q: np.ndarray, dy: np.ndarray, slopes: np.ndarray) -> None:
        """`slopes` are the gradients of the block's shares, less their weighted mean."""
        of_scores = block.shares * slopes * (block.flattening * self.head_size**-0.5)
        outputs["dq"][block.queries] = of_scores @ block.k
        outputs["dk"][block.keys] += of_scores.T @ q
        outputs["dv"][block.keys] += block.shares.T @ dy

    @staticmethod
    def _slopes(block: _Block, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        dy = inputs["dy"][block.queries]
        return dy @ block.v.T, (dy * inputs["y"][block.queries]).sum(1, keepdims=True)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        outputs = self._zeros(pass_, inputs)
        for block in self._blocks(inputs):
            if pass_ == "forward":
                outputs["y"][block.queries] = block.shares @ block.v
                outputs["lse"][block.queries] = block.lse[:, 0]
            else:
                q, dy = inputs["q"][block.queries], inputs["dy"][block.queries]
                self._add_gradients(outputs, block, q, dy, np.subtract(*self._slopes(block, inputs)))
        return outputs

    def _largest_products(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """[row, 1]: the most that each row's scaled product with any of the others can be."""
        own, most = np.einsum("ij,ij->i", rows, rows), np.einsum("ij,ij->i", others, others).max()
        return np.asarray(np.sqrt(own)[:, None] * np.sqrt(most) * self.head_size**-0.5)

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        outputs = self._zeros(pass_, inputs)
        for block in self._blocks(inputs):
            q = inputs["q"][block.queries]
            growth = 1 + self._largest_products(q, block.k) / _SCORE_UNIT
            shares = (block.shares + FLOAT16_LEAST_NORMAL) * np.minimum(growth, _MOST_GROWTH)
            if pass_ == "forward":
                values = np.abs(block.v)
                outputs["y"][block.queries] = shares @ values
                if self.sinks:  # what they take counts as an average key's, or a small share's rounding would be all
                    taken = np.maximum(1 - block.shares.sum(1, keepdims=True), 0)
                    outputs["y"][block.queries] += taken * values.mean(0)
                outputs["lse"][block.queries] = growth[:, 0]
            else:
                dy = inputs["dy"][block.queries]
                slopes = sum(map(np.abs, self._slopes(block, inputs))) + self._largest_products(dy, block.v)
                # The cap's slope is one less a square, so it errs as much as 1 does.
                sizes = block._replace(shares=shares, k=np.abs(block.k), flattening=1.0)
                self._add_gradients(outputs, sizes, np.abs(q), np.abs(dy), slopes)
        return outputs
