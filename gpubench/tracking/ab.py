"""`ab`'s policy: which cases can be compared with the base's, how long they are timed, and what may pass."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from gpubench.analysis.comparison import unlike
from gpubench.analysis.paired import THRESHOLD, is_settled, paired
from gpubench.analysis.verdict import Evidence, verdict
from gpubench.errors import InputError, suggest
from gpubench.report import Page
from gpubench.report.ab import ab_page
from gpubench.results import FAILED
from gpubench.results.table import Row
from gpubench.runner import Options, Progress
from gpubench.runner.duel import Duel, Duels
from gpubench.runner.mixing import doubts
from gpubench.runner.revisions import versions
from gpubench.units import tile_text

# The verdicts of a case that was not compared. Each stops a pass unless it is allowed.
UNCOMPARED = ("new", "removed", "mended", "unmatched")


@dataclass(frozen=True)
class Terms:
    """What a change is held to."""

    base: str
    build: str | None = None
    threshold: float = THRESHOLD
    allowed: Collection[str] = ()

    def __post_init__(self) -> None:
        for word in self.allowed:
            if word not in (known := (*UNCOMPARED, "unclear")):
                raise InputError(f"--allow: '{word}' is no verdict that can be allowed; {suggest(word, known)}")


def _obstacle(duel: Duel, is_mixed: bool) -> tuple[str, str] | None:
    """The verdict and the reason of a case whose times are not to be compared."""
    base, new = duel.base, duel.new
    if new["status"] in FAILED:
        names_no_tile = bool(new["tile"]) and not new["reason"].startswith("with the tile")
        tile = f"with the tile {tile_text(new['tile'])}: " if names_no_tile else ""
        return new["status"], tile + new["reason"]
    if new["status"] == "skipped":
        is_too_large = "too_large" in new.get("flags", ())
        found = "unmatched" if is_too_large else "skipped" if base["status"] == "skipped" else "removed"
        return found, f"in this tree: {new['reason']}"
    if base["status"] != "ok":
        found = "unmatched" if is_mixed else {"skipped": "new", "wrong": "mended"}.get(base["status"], "unmatched")
        return found, f"in the base: {base['reason']}"
    if is_mixed:
        return "unmatched", "the base may not have run its own code"
    if set(base["constant"]) != set(new["constant"]):
        return "unmatched", "unlike work: the versions prepare different inputs outside the timing"
    return ("unmatched", reason) if (reason := unlike(base, new)) else None


def _evidence(duel: Duel) -> Evidence:
    """Taking turns puts a disturbance on both sides and into the interval, so only escaped work spoils it."""
    return replace(paired(duel.ratios), too_low=duel.new["too_low"], base_too_low=duel.base["too_low"])


def _row(duel: Duel, is_mixed: bool, threshold: float) -> Row:
    job, case, sides = duel.job, duel.job.case, (duel.base, duel.new)
    row: Row = {"layer": duel.entry.layer, "op": case.op.name, "pass": case.pass_, "dtype": case.dtype}
    row |= {"batch": case.op.batch, "backend": job.backend, "kernel": job.kernel, "pairs": len(duel.ratios)}
    if obstacle := _obstacle(duel, is_mixed):
        times = [side["median_ms"] if side["status"] == "ok" else None for side in sides]
        figures = [*times, None, None, None, *obstacle]
    else:
        evidence, times = _evidence(duel), list(map(statistics.median, zip(*duel.times_ms, strict=True)))
        figures = [*times, evidence.ratio, evidence.low, evidence.high, verdict(evidence, threshold), None]
    row |= zip(("base_ms", "median_ms", "ratio", "low", "high", "verdict", "reason"), figures, strict=True)
    return row | {"base_flags": duel.base.get("flags", [])} | {key: duel.new.get(key, []) for key in ("flags", "notes")}


def against_base(suite: str, options: Options, terms: Terms, progress: Progress) -> Page:
    """Times the plugins against the base's. The page has the exit code."""
    if not options.plugins:
        raise InputError("ab compares two versions of a plugin; name this tree's with --plugin FILE")
    with versions([Path(path) for path in options.plugins], terms.base, terms.build) as sides:
        duels = Duels(suite, options, sides, progress)
        device, found = duels.checked()
        mixed = doubts(sides)

        def goes_on(duel: Duel) -> bool:
            return not (_obstacle(duel, bool(mixed)) or is_settled(duel.ratios, terms.threshold))

        duels.race(found, goes_on)
    rows = [_row(duel, bool(mixed), terms.threshold) for duel in found]
    # Mild noise can leave a case unclear and still bound its change. Escaped work or a blind interval does not.
    unclear = [_evidence(duel) for duel, row in zip(found, rows, strict=True) if row["verdict"] == "unclear"]
    required = {*UNCOMPARED, *("unclear" for one in unclear if one.is_spoilt or one.is_blind)} - {*terms.allowed}
    verdicts = {row["verdict"] for row in rows} - {"skipped"}
    is_waived = bool(verdicts) and verdicts <= {*UNCOMPARED} - required
    return ab_page(Path(suite).stem, terms.base, device, rows, mixed, required, is_waived)
