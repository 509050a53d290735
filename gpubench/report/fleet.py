"""A summary of many devices that fits a screen."""

import math
import statistics

import pandas as pd

from gpubench.analysis.fleet import Kind, Standing
from gpubench.report.page import Cell, Page, Table, number, ratio
from gpubench.report.wording import SHORT_PASS
from gpubench.units import listing

_MOST_KINDS, _MOST_OUTLIERS = 12, 8
_OUTLYING = ("slow", "slow in part", "fast")


def _worst_case(standing: Standing) -> str:
    if standing.worst is None or standing.verdict == "fast":
        return ""
    key, factor = standing.worst
    layer, pass_ = next(row.layer for row in standing.card.rows if row.key == key), key.columns["pass"]
    return f"{layer} {SHORT_PASS.get(pass_, pass_)} {factor - 1:+.0%}"


def outlier_blocks(kinds: list[Kind]) -> list[Table | Cell]:
    """Nothing unless some devices are alike."""
    alike = [
        member
        for kind in kinds
        if len({one.card.latest.card[1:] for one in kind.members}) > 1
        for member in kind.members
    ]
    outliers = sorted((one for one in alike if one.verdict in _OUTLYING), key=lambda one: -one.relative)
    if not outliers:
        return [Cell("No outlier among like devices.", "good")] if alike else []
    rows: list[list[Cell | str]] = [
        [
            one.name,
            one.device if len(kinds) > 1 else "",
            Cell(f"{one.relative - 1:+.1%}", "strong", one.relative),
            _worst_case(one),
            Cell(", ".join([one.verdict, *one.card.conditions]), "warn" if one.verdict == "fast" else "bad"),
        ]
        for one in outliers[:_MOST_OUTLIERS]
    ]
    more = f" {len(outliers) - len(rows)} more are in --format csv." if len(outliers) > len(rows) else ""
    headers = ["outlier", "device", ">time", "worst case", "verdict"]
    return [
        Table(
            "outliers among like devices", headers, rows, f"Time is against that of a typical device of its name.{more}"
        )
    ]


def _kind_row(kind: Kind) -> list[Cell | str]:
    sound = [one for one in kind.members if not one.troubles] or kind.members
    steps = sorted(one.step_ms for one in sound if math.isfinite(one.step_ms))
    times = (
        [number(statistics.median(steps), tone="strong"), number(steps[0]), number(steps[-1])]
        if steps
        else [Cell("")] * 3
    )
    device = kind.device + {"cpu": " (CPU)", "unknown": " (imported)"}.get(kind.members[0].card.latest.device.kind, "")
    return [device, str(len(kind.members)), *times, str(kind.shared), ratio(kind.speedup, "strong")]


def fleet_page(kinds: list[Kind]) -> Page:
    members = [(kind, member) for kind in kinds for member in kind.members]
    records = [
        {
            "name": one.name,
            "device": one.device,
            "machine": one.card.latest.card.host,
            "uuid": one.card.latest.card.uuid,
        }
        | {"step_ms": one.step_ms, "relative": one.relative, "verdict": one.verdict, "worst_case": _worst_case(one)}
        | {
            "device_speedup": kind.speedup,
            "failed": one.card.failed,
            "complete": one.card.latest.complete,
            "flags": one.card.conditions,
            "left_out": str(one.card.latest.left_out or ""),
        }
        for kind, one in members
    ]
    headers = ["device", ">count", ">step ms", ">least", ">most", ">shared cases", ">speed-up"]
    more = f" {len(kinds) - _MOST_KINDS} more kinds are in --format csv." if len(kinds) > _MOST_KINDS else ""
    caption = (
        f"The step is of the cases that all share, each at its fastest backend. Speed-up is a geometric mean.{more}"
    )
    page = Page(f"{len(members):,} results", pd.DataFrame(records))
    page.blocks += [
        Table("", headers, [_kind_row(kind) for kind in kinds[:_MOST_KINDS]], caption),
        *outlier_blocks(kinds),
    ]
    page.blocks += [Cell(note, "warn") for note in {str(one.card.latest.left_out or "") for _, one in members} if note]
    if troubled := [f"{one.name} ({', '.join(one.troubles)})" for _, one in members if one.troubles]:
        page.blocks.append(Cell(f"Not whole: {listing(troubled, 5)}.", "bad"))
    if unmatched := [one.name for _, one in members if one.verdict == "unmatched"]:
        page.blocks.append(Cell(f"No case or timing mode in common with their kind: {listing(unmatched, 5)}.", "warn"))
    page.blocks.append(Cell("--full compares them case by case.", "dim"))
    return page
