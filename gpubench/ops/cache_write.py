"""Stores a step's new keys and values into the cache, each token's at the slot that it is given.

The work does not depend on the rest of a cache, however long it is, so only the part around the new tokens is held.
"""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.hard import HardData, scaled
from gpubench.ops.key_cache import KeyCache
from gpubench.ops.op import Arrays, Ports, Tensor
from gpubench.ops.precision import Precision

_STARTS = 16  # the places at which the new tokens may begin, in the part that is held of a plain cache


class CacheWrite(KeyCache):
    """It has the input and the fields of the attention that follows it. `keys` counts the new ones too."""

    name: ClassVar[str] = "cache_write"
    passes: ClassVar[tuple[str, ...]] = ("forward",)
    ports: ClassVar[Ports] = Ports(input="k", output="k_cache")

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        self._require_a_key_a_step("steps that are written")
        return self

    @property
    def page_slots(self) -> int:
        """Slot s is at [s // page_slots, :, s % page_slots] of the cache."""
        return self.page or min(self.key_count, self.steps + _STARTS - 1)

    @property
    def _pages_each(self) -> int:
        return (self.steps + 2 * self.page - 2) // self.page if self.page else 1

    @property
    def _pages(self) -> int:
        """A paged cache has one more, that nothing may write to."""
        return self.batch * self._pages_each + bool(self.page)

    @property
    def _new(self) -> tuple[str, ...]:
        return ("k",) if self.shared_values else ("k", "v")

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"slots": Tensor((self.steps, self.batch), "integers", axes=("step", "batch"))}
        for name, cache in zip(self._new, self._cache(self._pages, self.page_slots), strict=False):
            shape, axes = (self.steps, self.batch, self.key_heads, cache.shape[-1]), ("step", "batch", "head")
            tensors[name] = Tensor(shape, "sequence", axes=(*axes, cache.axes[-1]))
            tensors[f"{name}_cache"] = replace(cache, only_stored_to=True)
        return tensors

    def reads(self, pass_: str) -> tuple[str, ...]:
        return (*self._new, *self.writes(pass_), "slots")

    def writes(self, pass_: str) -> tuple[str, ...]:
        return tuple(f"{name}_cache" for name in self._new)

    def read_share(self, pass_: str, name: str) -> float | None:
        return self.steps * self.batch / (self._pages * self.page_slots) if name in self.writes(pass_) else None

    def flops(self, pass_: str) -> int:
        return 0

    def terms(self, pass_: str) -> int:
        return 1

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return ("head",)

    def _slots(self, seed: int) -> np.ndarray:
        """With a seed other than 0, the sequences are that many keys further on, in other pages."""
        starts = (self.key_counts - self.steps + seed) % (self.page or self.page_slots - self.steps + 1)
        pages, offsets = np.divmod(starts + np.arange(self.steps)[:, None], self.page_slots)
        order = np.random.default_rng(seed).permutation(self._pages) if self.page else np.arange(self._pages)
        slots = order[np.arange(self.batch) * self._pages_each + pages] * self.page_slots + offsets
        return np.asarray(slots, np.int32)

    def integers(self) -> Arrays:
        return {"slots": self._slots(0)}

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return [
            HardData("other slots", lambda inputs: {"slots": self._slots(1)}),
            scaled("large keys and tiny values", {"k": precision.reach, "v": -precision.reach}),
        ]

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        pages, offsets = np.divmod(inputs["slots"], self.page_slots)
        outputs = {name: inputs[name].copy() for name in self.writes(pass_)}
        for name in self._new:
            outputs[f"{name}_cache"][pages, :, offsets] = inputs[name]
        return outputs

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        """A copy has no rounding error."""
        return {name: np.zeros_like(inputs[name]) for name in self.writes(pass_)}
