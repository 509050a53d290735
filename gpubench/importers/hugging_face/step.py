"""What a model is asked to do."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["prefill", "decode", "training"]


@dataclass(frozen=True)
class Step:
    mode: Mode = "prefill"
    batch: int = 1
    # A sequence's tokens, or in decoding the keys that the new token sees, its own included. None takes a usual length.
    length: int | None = None
    last_logits: bool = False  # it works out logits for the last token only, as an engine's does
    fills_cache: bool = False  # a prefill stores its keys and values
