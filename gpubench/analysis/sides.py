"""The sides of a comparison: which runs make each, and each side's latest runs pooled."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from gpubench.results.frames import read_every
from gpubench.results.store import Source
from gpubench.results.table import step_names

_POOLED_RUNS = 10
_MEASURE = ["side", "job", "work", "method", "flush"]  # what times must share to be pooled
_POOLED = ["median_ms", "honest_ms", "uncertainty", "flags", "too_low", "disturbed", "usable"]
# What may tell sides apart: a device and label, a card, or a run.
_WAYS = (["source", "history"], ["source", "history", "machine", "card"], ["number"])


def read_timed(sources: Sequence[Source], skipped: Callable[[str], object]) -> pd.DataFrame:
    """The table of the sources' timed runs, each with its `origin`: what the user would call it."""
    table, origins = read_every(sources, skipped), dict[int, str]()
    for source, (_, runs) in zip(sources, table.drop_duplicates("number").groupby("source"), strict=True):
        timed = {number: run for number, run in zip(runs["number"], runs["header"], strict=True) if not run.is_verify}
        if not timed:
            skipped(f"skipped {getattr(source, 'path', source)}: it is from gpubench verify, and has no times")
        for number, run in timed.items():
            place = source if len(sources) > 1 else run.path
            origins[number] = Path(place).stem if isinstance(place, str | os.PathLike) else run.id
    return table.assign(origin=table["number"].map(origins)).dropna(subset="origin")


def _plainest_names(latest: pd.DataFrame) -> pd.Series:
    """The first kind of name that tells the sides' latest runs apart."""
    devices, cards = latest["history"], latest["machine"] + [f" {run.device.label}" for run in latest["header"]]
    numbered = devices.mask(devices.duplicated(keep=False), devices + " #" + (latest["side"] + 1).astype(str))
    return next((names for names in (devices, latest["machine"], cards, latest["origin"]) if names.is_unique), numbered)


def with_sides(table: pd.DataFrame, by_card: bool = False) -> pd.DataFrame:
    """Gives each row its `side`, and puts the sides in order.

    A source has a side for each device name and label. Where that leaves nothing to compare, it has one for each card,
    or else for each run.
    """
    runs = table.drop_duplicates("number").sort_values("source", kind="stable")
    ways = _WAYS[1:] if by_card else _WAYS
    way = next((way for way in ways if len(runs.drop_duplicates(way)) > 1), _WAYS[-1])
    runs = runs.assign(side=runs.groupby(way, sort=False).ngroup())
    names = _plainest_names(runs.drop_duplicates("side", keep="last").sort_values("side")).tolist()
    places = table["number"].map(dict(zip(runs["number"], runs["side"], strict=True)))
    return table.assign(side=np.array(names, object)[places.to_numpy(int)]).iloc[np.argsort(places, kind="stable")]


def _current(table: pd.DataFrame) -> pd.DataFrame:
    """The latest row of each case. A run of a whole suite ends the layers that have been renamed or removed."""
    suites = [table["side"], table["suite"]]
    is_whole = pd.Series([run.has_every_layer for run in table["header"]], table.index)
    last_whole = table["number"].where(is_whole).groupby(suites).transform("max").fillna(0)
    is_kept = (table["number"] >= last_whole).groupby([*suites, table["layer"]]).transform("any")
    is_stale = table["is_step"] & (table["number"] < table["number"].groupby(suites).transform("max"))
    rows = table[is_kept & ~is_stale]
    place = rows.groupby(["side", "suite", "layer", "pass", "dtype", "batch", "implementation"], sort=False).ngroup()
    return rows.loc[place.drop_duplicates(keep="last").sort_values().index]


def _pooled_times(table: pd.DataFrame) -> pd.DataFrame:
    """By `measure`: the median of its last runs, with its doubts. Doubtful runs count only if all are so."""
    times = table.loc[table["median_ms"].notna(), ["measure", "number", *_POOLED]]
    times = times.drop_duplicates(["measure", "number"])
    doubt = 2 * times["too_low"] + times["disturbed"]
    times = times[doubt == doubt.groupby(times["measure"]).transform("min")].groupby("measure").tail(_POOLED_RUNS)
    latest = times.drop_duplicates("measure", keep="last").set_index("measure").sort_index()
    runs = times["median_ms"].groupby(times["measure"])
    ms, count, deviation = runs.median(), runs.size(), times["median_ms"].map(np.log).groupby(times["measure"]).std()
    # 1.25 turns a mean's standard error into a median's.
    between_runs = 1.25 * scipy.special.stdtrit(count - 1, 0.975) * deviation / np.sqrt(count)
    within = np.maximum(latest["uncertainty"], (runs.max() - runs.min()) / ms)
    uncertainty = between_runs.where(count >= 3, within)
    return latest.assign(median_ms=ms, honest_ms=ms.mask(latest["too_low"]), uncertainty=uncertainty)


def pooled(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each side and case, with the time of its last runs together."""
    table = table.assign(measure=table.groupby(_MEASURE, dropna=False).ngroup())
    rows = _current(table).assign(runs=table.groupby("side")["number"].transform("nunique"))
    timed = rows.loc[rows["median_ms"].notna(), "measure"]
    times = _pooled_times(table).loc[timed].set_axis(timed.index)
    for name in _POOLED:
        rows.loc[timed.index, name] = times[name]
    # A published time comes with no interval, so only the other side's can be asked to exclude no change.
    is_published = [bool(run.imported) for run in rows["header"]]
    rows.loc[is_published, "uncertainty"] = 0.0
    layers, dtypes, batches = (rows.loc[~rows["is_step"], name].tolist() for name in ("layer", "dtype", "batch"))
    step_of = step_names(layers, dtypes, batches, any(is_published))
    places = zip(rows["step_name"], rows["dtype"], rows["batch"], strict=True)
    return rows.assign(step=[name or step_of(dtype, batch) for name, dtype, batch in places])
