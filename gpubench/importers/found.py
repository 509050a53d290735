"""What an importer finds in a file."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from gpubench.ops import Case, Op
from gpubench.suite import limits
from gpubench.suite.writer import Draft, clean


class Published(NamedTuple):
    device: str
    case: Case
    median_ms: float
    precision: str  # as the table calls it


@dataclass
class Found:
    layers: list[Draft] = field(default_factory=list)
    times: list[Published] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def add(
        self, name: str, op: Op, repeat: int = 1, passes: tuple[str, ...] | None = None, dtype: str = "float32"
    ) -> None:
        limits.require_sane(op)
        self.layers.append(Draft(name, op, repeat, passes, dtype))

    def left_out_lines(self) -> list[str]:
        counts = [f"{clean(name)} x{count}".replace(" ", "\0") for name, count in self.left_out.most_common()]
        lines = textwrap.wrap(f"Left out: {', '.join(counts)}", 110, break_long_words=False, break_on_hyphens=False)
        return [line.replace("\0", " ") for line in lines] if counts else []
