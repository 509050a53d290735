"""What an importer finds in a file."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpubench.importers.graph import Node
from gpubench.ops import Case, Op
from gpubench.suite import limits
from gpubench.suite.schema import Omission
from gpubench.suite.writer import Draft, clean

OTHER_CELL = "A recurrent layer has gates or activations of its own. It is timed with the usual ones, at its own sizes."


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
    omissions: dict[object, Omission] = field(default_factory=dict)  # what was left out and is work, each kind once
    is_model: bool = False  # its layers are one network's step, rather than a list of shapes
    parameters: int | None = None  # of the whole model, if they were counted in it
    fallback_dtype: str | None = None  # for a device that lacks the layers' own
    graph: Sequence[Node] = ()  # a model's, after fusing
    places: dict[Node, int] = field(default_factory=dict)  # of its nodes' ops among the layers
    inputs: str = ""  # those that were made up for a config's model, in words
    cache_windows: dict[str, int] = field(default_factory=dict)  # the most tokens that a module's cache holds
    has_values: bool = True  # it is not on the meta device, so a module itself can be timed

    def add(
        self,
        name: str,
        op: Op,
        repeat: int = 1,
        passes: tuple[str, ...] | None = None,
        dtype: str = "float32",
        tied: bool = False,
    ) -> None:
        limits.require_sane(op)
        self.layers.append(Draft(name, op, repeat, passes, dtype, tied))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def leave(
        self,
        what: str,
        flops: int = 0,
        moved_bytes: int = 0,
        is_product: bool = False,
        is_backward: bool = False,
    ) -> None:
        """Something of the source that no layer stands for. A product with no FLOPs is one of unknown size."""
        self.left_out[f"{what} (backward)" if is_backward else what] += 1
        if flops or moved_bytes or is_product:
            kind = what, is_product, is_product and not flops, is_backward
            held = self.omissions.get(kind) or Omission(
                what=clean(what), count=0, products=is_product, backward=is_backward
            )
            more = {"count": held.count + 1, "flops": held.flops + flops, "bytes": held.bytes + moved_bytes}
            self.omissions[kind] = held.model_copy(update=more)

    def left_out_lines(self) -> list[str]:
        counts = [f"{clean(name)} x{count}".replace(" ", "\0") for name, count in self.left_out.most_common()]
        lines = textwrap.wrap(f"Left out: {', '.join(counts)}", 110, break_long_words=False, break_on_hyphens=False)
        return [line.replace("\0", " ") for line in lines] if counts else []
