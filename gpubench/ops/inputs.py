"""What a layer receives: an image, a vector or a sequence, for each member of the batch."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Discriminator, Tag, model_validator

from gpubench.ops.fields import Count, Fields, Real

IMAGE_AXES = ("batch", "channel", "row", "column")
SEQUENCE_AXES = ("step", "batch", "feature")


class Image(Fields):
    channels: Count
    height: Count
    width: Count

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, self.height, self.width)

    def __str__(self) -> str:
        return f"an image of {self.channels}x{self.height}x{self.width}"


class Vector(Fields):
    features: Count
    nonzeros: Real | None = None  # a row's mean; with it the batch is a CSR matrix

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.nonzeros is not None and not 0 < self.nonzeros <= self.features:
            raise ValueError(
                f"nonzeros: must be over 0 and at most the {self.features} features, got {self.nonzeros:g}"
            )
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.features,)

    def __str__(self) -> str:
        return f"a {'sparse ' if self.nonzeros else ''}vector of {self.features} features"


class Span(Fields):
    """Lengths spread evenly between two ends."""

    min: Count
    max: Count


def _form(lengths: Any) -> str | None:
    return "<span>" if isinstance(lengths, dict | Span) else "<list>" if isinstance(lengths, list | tuple) else None


Lengths = Annotated[
    Annotated[tuple[Count, ...], Tag("<list>")] | Annotated[Span, Tag("<span>")],
    Discriminator(_form, custom_error_type="form", custom_error_message="expected a list, or { min = 5, max = 50 }"),
]


class Sequences(Fields):
    """Padded to `steps`. A step holds features, or one token of a vocabulary."""

    steps: Count
    features: Count | None = None
    vocabulary: Count | None = None
    lengths: Lengths | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if (self.features is None) == (self.vocabulary is None):
            raise ValueError("a sequence has steps, and either features or vocabulary")
        if self.lengths == ():
            raise ValueError("lengths: the list is empty")
        if isinstance(self.lengths, Span) and self.lengths.min > self.lengths.max:
            raise ValueError(f"lengths: min, {self.lengths.min}, is over max, {self.lengths.max}")
        if self.longest > self.steps:
            raise ValueError(f"lengths: {self.longest} is more than the {self.steps} steps")
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.steps, self.features) if self.features else (self.steps,)

    @property
    def longest(self) -> int:
        return self.lengths.max if isinstance(self.lengths, Span) else max(self.lengths or [self.steps])

    def __str__(self) -> str:
        return f"a sequence of {f'{self.features} features' if self.features else 'tokens'}"

    def of(self, features: int) -> "Sequences":
        return self.model_copy(update={"features": features, "vocabulary": None})

    def lengths_for(self, batch: int) -> np.ndarray:
        """Each sequence's length. Those from a span are shuffled, so that no kernel can rely on their order."""
        if not isinstance(self.lengths, Span):
            return np.resize(np.array(self.lengths or [self.steps], np.int32), batch)
        spread = np.linspace(self.lengths.max, self.lengths.min, batch).round().astype(np.int32)
        return np.random.default_rng(0).permutation(spread)

    def for_batch(self, batch: int) -> "Sequences":
        """A list of lengths is cut or repeated to fit."""
        if not isinstance(self.lengths, tuple):
            return self
        return self.model_copy(update={"lengths": tuple(self.lengths_for(batch).tolist())})

    def bucket(self, above: int, bound: int) -> tuple["Sequences", float] | None:
        """Those longer than `above` and at most `bound`, padded to it, and their share of all, if there are any."""
        lengths: Span | tuple[int, ...]
        if isinstance(self.lengths, Span):
            least, most = max(self.lengths.min, above + 1), min(self.lengths.max, bound)
            share = max(most - least + 1, 0) / (self.lengths.max - self.lengths.min + 1)
            lengths = Span(min=least, max=most)
        else:
            every = self.lengths or (self.steps,)
            lengths = tuple(length for length in every if above < length <= bound)
            share = len(lengths) / len(every)
        return (self.model_copy(update={"steps": bound, "lengths": lengths}), share) if share else None


Input = Image | Vector | Sequences


def within_lengths(steps: int, lengths: np.ndarray) -> np.ndarray:
    """[step, sequence]: whether it is data rather than padding."""
    return np.arange(steps)[:, None] < lengths
