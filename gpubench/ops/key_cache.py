"""What attention and cache_write share: the heads, and how each sequence's keys and values are kept.

A plain cache is [batch, head, key, feature]. A paged one is [page, head, slot, feature], in shuffled order.
"""

from typing import Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.fields import Count, Option
from gpubench.ops.inputs import Lengths, Sequences, Span
from gpubench.ops.op import Tensor
from gpubench.ops.shaped import Shaped


class KeyCache(Shaped):
    input: Sequences
    heads: Count
    kv_heads: Count | None = None
    keys: Count | None = None
    value_size: Count | None = None
    key_lengths: Lengths | None = None
    page: Count | None = None
    shared_values: Option = None  # the values are the keys' first features, as in a latent cache

    @model_validator(mode="after")
    def _has_a_cache(self) -> Self:
        lengths = self.key_lengths
        if self.features % self.heads:
            raise ValueError(f"heads: {self.heads} does not divide the {self.features} features")
        if self.heads % self.key_heads:
            raise ValueError(f"kv_heads: {self.key_heads} does not divide the {self.heads} heads")
        if self.shared_values and self.value_features > self.head_size:
            raise ValueError(f"value_size: {self.value_size} shared values do not fit in a key of {self.head_size}")
        if isinstance(lengths, tuple) and len(lengths) != self.batch:
            raise ValueError(f"key_lengths: {len(lengths)} are listed, but the batch is {self.batch}")
        if isinstance(lengths, Span) and lengths.min > lengths.max:
            raise ValueError(f"key_lengths: min, {lengths.min}, is over max, {lengths.max}")
        if self._extremes[1] > self.key_count:
            raise ValueError(f"key_lengths: {self._extremes[1]} is more than the {self.keys} keys")
        return self

    def _require_a_key_a_step(self, what: str) -> None:
        if (fewest := self._extremes[0]) < self.steps:
            field = "key_lengths" if self.key_lengths else "keys"
            raise ValueError(f"{field}: {fewest} are fewer than the {self.steps} {what}")

    @property
    def _extremes(self) -> tuple[int, int]:
        """The fewest keys that a sequence has, and the most."""
        if isinstance(self.key_lengths, Span):
            return self.key_lengths.min, self.key_lengths.max
        lengths = self.key_lengths or (self.keys or self.steps,)
        return min(lengths), max(lengths)

    @property
    def steps(self) -> int:
        return self.input.steps

    @property
    def key_count(self) -> int:
        """The most that a sequence may have."""
        return self.keys or self._extremes[1]

    @property
    def key_counts(self) -> np.ndarray:
        """Each sequence's own."""
        return Sequences(steps=self.key_count, features=1, lengths=self.key_lengths).lengths_for(self.batch)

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
    def value_features(self) -> int:
        return self.value_size or self.head_size

    @property
    def token_elements(self) -> int:
        """What the cache holds for one position of one sequence."""
        return self.key_heads * (self.head_size + (0 if self.shared_values else self.value_features))

    @property
    def _value_axis(self) -> str:
        return "feature" if self.value_features == self.head_size else "value"

    def _cache(self, pages: int, slots: int) -> tuple[Tensor, Tensor]:
        """The keys and the values. Without `page`, each sequence has one page."""
        shape = pages, self.key_heads, slots
        axes = ("page", "head", "slot") if self.page else ("batch", "head", "key")
        return (
            Tensor((*shape, self.head_size), axes=(*axes, "feature")),
            Tensor((*shape, self.value_features), axes=(*axes, self._value_axis)),
        )

    def with_batch(self, batch: int) -> Self:
        resized = super().with_batch(batch)
        if not isinstance(self.key_lengths, tuple):
            return resized
        lengths = tuple(np.resize(self.key_lengths, batch).tolist())
        return resized.model_copy(update={"key_lengths": lengths, "keys": self.key_count})

    def resized(self, axis: str, length: int) -> Self:
        """A row of the heads is one head of keys, with the queries that share it."""
        if axis != "head":
            return self.with_batch(length)
        heads = length * self.group
        source = self.input.of(heads * self.head_size)
        return self.model_copy(update={"input": source, "heads": heads, "kv_heads": length})
