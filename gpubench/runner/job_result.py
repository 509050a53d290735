"""What became of one job."""

from dataclasses import dataclass, field, replace

from gpubench.backends import Tile
from gpubench.results.format import Trial
from gpubench.worker import Failed, Passed, Skipped
from gpubench.worker.replies import Plan


@dataclass(frozen=True)
class JobResult:
    outcome: Passed | Failed | Skipped
    tile: Tile | None = None
    tile_source: str | None = None
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    constant: tuple[str, ...] = ()

    def under(self, plan: Plan) -> "JobResult":
        """With what the plan has to say."""
        return replace(self, notes=[*plan.notes, *self.notes], constant=plan.constant)


def trial_of(tile: Tile, outcome: Passed | Failed | Skipped) -> Trial:
    """A tile's checks at full size as a trial, with no time."""
    if isinstance(outcome, Skipped):
        return Trial(tile=tile, status="invalid", reason=outcome.reason)
    if isinstance(outcome, Failed):
        return Trial(tile=tile, status=outcome.status, reason=outcome.reason)
    return Trial(tile=tile, status="ok")
