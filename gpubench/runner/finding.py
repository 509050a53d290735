"""What became of one job."""

from dataclasses import dataclass, field, replace

from gpubench.backends import Tile
from gpubench.results.format import Trial
from gpubench.worker import Failed, Passed, Skipped


@dataclass(frozen=True)
class Finding:
    outcome: Passed | Failed | Skipped
    tile: Tile | None = None
    tile_source: str | None = None
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    def noting(self, notes: tuple[str, ...]) -> "Finding":
        return replace(self, notes=[*notes, *self.notes])
