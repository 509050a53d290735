"""The question that `llm` makes a suite to answer, and the names of that suite's steps."""

from msgspec import Struct


class Serving(Struct, kw_only=True, frozen=True):
    """A language model as `llm` was asked about it, and what follows from its sizes alone."""

    model: str
    dtype: str
    weights: str | None = None  # their format, if they are quantised
    batches: list[int]
    prompt: int
    generate: int
    gpus: int = 1
    price: float | None = None  # of an hour on one GPU
    parameters: int
    weight_bytes: int  # of the whole model
    cache_bytes: int  # of one sequence, with its prompt and all that it generates
    largest_batch: int  # that fits on the devices
    advice: str | None = None  # what would fit, if none of the batches does
    notes: list[str] = []

    @property
    def misfit(self) -> str:
        return f"{self.model} in {self.precision} does not fit at batch {self.batches[0]:,}. {self.advice}"

    @property
    def precision(self) -> str:
        return f"{self.dtype} with {self.weights} weights" if self.weights else self.dtype


USABLE_MEMORY = 0.9  # of a device's, for weights and cache. Engines keep the rest for activations and the runtime
PREFILL = "prefill"  # the name of the step that reads a prompt


def decoding(batch: int) -> str:
    """The name of the step that adds a token to so many sequences."""
    return f"decode at batch {batch}"
