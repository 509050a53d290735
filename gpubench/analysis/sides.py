"""The sides of a comparison: which runs make each, and each side's latest runs pooled."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from gpubench.errors import InputError
from gpubench.results import Run
from gpubench.results.store import Source
from gpubench.results.table import read_table, step_names

_POOLED_RUNS = 10
_MEASURE = ["side", "job", "work", "method", "flush"]  # what times must share to be pooled
_WAYS = (["source", "history"], ["source", "history", "machine", "card"], ["number"])


def read_timed(sources: Sequence[Source], skipped: Callable[[str], object]) -> pd.DataFrame:
    """The table of the sources' timed runs, each with its `origin`: what the user would call it."""
    table = read_table(*sources, skipped=skipped)
    runs = table.drop_duplicates("number") if len(table) else pd.DataFrame(columns=["source", "header"])
    for index, source in enumerate(sources):
        name, headers = getattr(source, "path", source), runs.loc[runs["source"] == index, "header"]
        if headers.empty:
            raise InputError(f"{name}: there is no result with a case in it")
        if all(run.is_verify for run in headers):
            skipped(f"skipped {name}: it is from gpubench verify, and has no times")

    def origin(index: int, run: Run) -> str:
        source = sources[index] if len(sources) > 1 else run.path
        return Path(source).stem if isinstance(source, str | os.PathLike) else run.id

    timed = zip(runs["number"], runs["source"], runs["header"], strict=True)
    origins = table["number"].map({number: origin(at, run) for number, at, run in timed if not run.is_verify})
    return table.assign(origin=origins)[origins.notna()]


def with_sides(table: pd.DataFrame, by_card: bool = False) -> pd.DataFrame:
    """Gives each row its `side`, and puts the sides in order.

    A source has a side for each device name and label. Where that leaves nothing to compare, it has one for each card,
    or else for each run. Sides get the plainest names that tell them apart.
    """
    runs = table.drop_duplicates("number").sort_values("source", kind="stable")
    way = next((way for way in _WAYS[by_card:] if len(runs.drop_duplicates(way)) > 1), _WAYS[-1])
    runs = runs.assign(side=runs.groupby(way, sort=False).ngroup())
    latest = runs.drop_duplicates("side", keep="last").sort_values("side")
    cards = latest["machine"] + [f" {run.device.label}" for run in latest["header"]]
    numbered = latest["history"].mask(
        latest["history"].duplicated(keep=False), latest["history"] + " #" + (latest["side"] + 1).astype(str)
    )
    choices = latest["history"], latest["machine"], cards, latest["origin"]
    names = next((names for names in choices if names.is_unique), numbered).tolist()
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


def pooled(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each side and case, at the median of its last runs. Those with doubts count only if all have them."""
    table = table.assign(measure=table.groupby(_MEASURE, dropna=False).ngroup())
    times = table[table["median_ms"].notna()].drop_duplicates(["measure", "number"])
    doubt = 2 * times["too_low"] + times["disturbed"]
    times = times[doubt == doubt.groupby(times["measure"]).transform("min")].groupby("measure").tail(_POOLED_RUNS)
    found = times.drop_duplicates("measure", keep="last").set_index("measure").sort_index()
    medians = times["median_ms"].groupby(times["measure"])
    count, deviation = medians.size(), times["median_ms"].map(np.log).groupby(times["measure"]).std()
    # 1.25 turns a mean's standard error into a median's.
    between_runs = 1.25 * stdtrit(count - 1, 0.975) * deviation / np.sqrt(count)
    within = np.maximum(found["uncertainty"], (medians.max() - medians.min()) / medians.median())
    found = found.assign(median_ms=medians.median(), uncertainty=between_runs.where(count >= 3, within))
    rows = _current(table).assign(runs=table.groupby("side")["number"].transform("nunique"))
    timed = rows.loc[rows["median_ms"].notna(), "measure"]
    for name in ("median_ms", "uncertainty", "flags", "too_low", "disturbed", "usable"):
        rows.loc[timed.index, name] = found[name].loc[timed].set_axis(timed.index)
    # A published time comes with no interval, so only the other side's can be asked to exclude no change.
    rows.loc[[bool(run.imported) for run in rows["header"]], "uncertainty"] = 0.0
    step_of = step_names(*(rows.loc[~rows["is_step"], name].tolist() for name in ("layer", "dtype", "batch")))
    return rows.assign(step=list(map(step_of, rows["dtype"], rows["batch"])))
