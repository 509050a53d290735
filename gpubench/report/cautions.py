"""What a reader must know before trusting a figure: its flags, its source, and why a case has none."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import pandas as pd

from gpubench.analysis.differences import short_commit
from gpubench.backends.registry import backends
from gpubench.report.page import MOST_ROWS, Cell, Tone
from gpubench.report.ruling import tone_of
from gpubench.report.wording import case_names, joined, status_tone
from gpubench.results import Run
from gpubench.results.table import Row, rows_in
from gpubench.units import listing

# What a table calls each flag, and what to do about it.
FLAGS = {
    "noisy": ("noisy", "the samples disagree, so the median is uncertain. Stop other work, or raise --samples"),
    "throttled": ("throttled", "the clock was held down. Check cooling and the power limit, or lock the clocks"),
    "shared": ("shared", "other processes were using the device. Stop them and run again"),
    "host_bound": ("host-bound", "the launch waits for the host, whose time counts. Take out its synchronising calls"),
    "other_stream": ("off-stream", "work went on after the clock stopped, so the time is too low. Launch on the given "
                     "stream"),
    "joint": ("joint", "PyTorch cannot run these backward passes apart. Its coefficient time is of both, and is what "
              "totals and ratios use"),
    "above_ceiling": ("over roof", "faster than the measured ceiling: the data stayed in a cache, or the kernel does "
                      "less arithmetic or has faster instructions than the probe"),
    "near_floor": ("tiny", "a third or more of the time is that of an empty launch, so it says little about the "
                   "kernel. Use a larger batch, or --step"),
    "untuned": ("untuned", "no other tile was tried, so this need not be the device's best"),
}  # fmt: skip


def peak_warnings(table: pd.DataFrame) -> list[Cell]:
    """Warns of tensor-core cases that ran only on backends which cannot reach their GPU's peak."""
    is_product = table["is_product"] & ~table["is_step"] & table["examination"].isna() & (table["dtype"] != "float32")
    timed, warnings = table[is_product & table["median_ms"].notna() & (table["device_kind"] == "cuda")], []
    for _, rows in timed.groupby("number"):
        device = rows["header"].iloc[0].device
        sm = device.sm if device.architecture.removeprefix("sm_").isdigit() else None
        notes = {name: one.tensor_core_note for name, one in backends().items() if sm in one.misses_peak_on}
        if (held_back := rows["implementation"].isin(list(notes)).groupby(rows["work"]).all()).any():
            count = f"{held_back.sum()} of {len(held_back)} tensor-core cases"
            warnings.append(Cell(f"{device.name} is undersold in {count}: {next(iter(notes.values()))}", "warn"))
    return list(dict.fromkeys(warnings))


def mixes_methods(row: Row) -> bool:
    """Whether one of its time and the vendor's is a graph's, and the other is not."""
    return {row["method"], row["vendor_method"]} == {"graph", "launch"}


def rests_on_doubt(row: Row) -> bool:
    """Whether its time or the vendor's is disturbed."""
    return bool(row["disturbed"] or row["vendor_usable"] is False)


def doubt_legend(table: pd.DataFrame) -> list[Cell]:
    text = "? marks a figure that rests on a shared or wildly spread time."
    return [Cell(text, "warn")] if table["disturbed"].any() else []


def imported_notes(runs: Iterable[Run]) -> list[Cell]:
    sources = listing(sorted({run.imported for run in runs if run.imported}))
    text = f"Times imported from {sources} were measured by others, in their own way, and not checked here."
    return [Cell(text, "warn")] if sources else []


def preamble(run: Run) -> list[Cell]:
    commit = short_commit(run)
    facts = [run.machine.name, f"{run.started:%Y-%m-%d %H:%M} UTC", *([f"commit {commit}"] if commit else [])]
    lines = [Cell(", ".join([*facts, *(f"{key}={value}" for key, value in run.tags.items())]), "dim")]
    if run.device.kind == "cpu":
        lines.append(Cell("These are CPU results: no GPU was used.", "warn"))
    lines += imported_notes([run])
    if not run.complete:
        lines.append(Cell("This run is incomplete: it stopped before its last case.", "bad"))
    return lines


def few(lines: list[Cell]) -> list[Cell]:
    """A long list of notes is cut, the gravest first."""
    if len(lines) <= MOST_ROWS:
        return lines
    gravest = sorted(lines, key=lambda line: line.tone != "bad")[:MOST_ROWS]
    return [*gravest, Cell(f"{len(lines) - MOST_ROWS:,} more notes are in --format csv.", "dim")]


def remarks(frame: pd.DataFrame) -> list[Cell]:
    """Why cases failed or were skipped, their notes and their flags. What applies to many is said once."""
    said: dict[tuple[str, Tone], list[str]] = defaultdict(list)
    for name, row in zip(case_names(frame), rows_in(frame), strict=True):
        if row["status"] != "ok":
            said[f"{row['status']}: {row['reason']}", status_tone(row["status"])].append(name)
        if row["status"] == "ok" and row["inexact"] is True and row["kernel"] != "builtin":
            said["checked against the wider bounds of an inexact algorithm", "warn"].append(name)
        elif row["status"] == "ok" and row["exact"] == "skipped":
            why = "the vendor's library missed the exact check, and passed the wider bounds of an inexact algorithm"
            said[why, "warn"].append(name)
        if row["constant"]:
            said[f"{' and '.join(row['constant'])} prepared once, outside the timing", "warn"].append(name)
        for note in row["notes"]:
            said[note, "dim"].append(name)
    lines = few([Cell(f"{listing(names)}: {text}", tone) for (text, tone), names in said.items()])
    return lines + flag_notes(frame["flags"], flags_of_all(frame))


def flag_notes(each: Iterable[Iterable[str]], everywhere: Collection[str] = ()) -> list[Cell]:
    raised = {flag for flags in each for flag in flags}
    return [
        Cell(f"{word}{' (every case)' if flag in everywhere else ''}: {advice}.", "warn")
        for flag, (word, advice) in FLAGS.items()
        if flag in raised
    ]


def flags_of_all(frame: pd.DataFrame) -> set[str]:
    """The flags that every passing case has, which are said once and not in each row."""
    flags = [set(each) for each in frame.loc[frame["status"] == "ok", "flags"]]
    return set.intersection(*flags) if len(flags) > 1 else set()


def flag_words(flags: Iterable[str]) -> list[str]:
    return [FLAGS[flag][0] for flag in dict.fromkeys(flags) if flag in FLAGS]


def check_cell(row: Row, said: Collection[str] = ()) -> Cell:
    words = flag_words(flag for flag in row["flags"] if flag not in said)
    if row["status"] == "ok" and row["exact"] == "skipped":
        words.append("not exact")
    return Cell(", ".join([row["status"], *words]), "warn" if words else status_tone(row["status"]))


def verdict_cell(verdict: str, flags: Iterable[str], more: Iterable[str] = ()) -> Cell:
    return Cell(joined(verdict, *flag_words(flags), *more), tone_of(verdict))
