"""Which runs are one history, and each case's series of times in it."""

import math

import numpy as np
import pandas as pd

from gpubench.analysis.judgement import LEAST_HISTORY

# A host is told apart when its first runs differ from the others' by this much, and each of them by half as much.
_LEAST_GAP = math.log(1.04)
# All that is read of earlier runs. Years of them are too many to carry every column along.
_OF_A_SERIES = [
    "number", "started", "header", "suite", "device", "device_kind", "layer", "op", "pass", "dtype", "batch", "backend",
    "kernel", "is_step", "job", "work", "flush", "method", "tile", "median_ms", "again", "flags", "disturbed",
    "throttled",
]  # fmt: skip


def series_rows(table: pd.DataFrame, wanted: pd.Series | bool = True) -> pd.DataFrame:
    """The rows whose times make histories, one a run and case. A case that was measured again has its last time."""
    rows = table.loc[table["honest_ms"].notna() & wanted, _OF_A_SERIES]
    # These keys are long and shared between rows, so a dict, which keeps a string's hash, is far quicker than pandas.
    numbers: dict[tuple[object, ...], int] = {}
    keys = zip(*(rows[name].tolist() for name in ("job", "work", "flush")), strict=True)
    series = np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)
    rows = rows.assign(series=series, settled_ms=rows["median_ms"])
    for index, again in rows.loc[rows["again"].astype(bool), "again"].items():
        if times := [one.median_ms for one, too_low in again if one.median_ms and not too_low]:
            rows.loc[index, "settled_ms"] = times[-1]
    is_repeated = rows.duplicated(["number", "series"])
    return rows[~is_repeated] if is_repeated.any() else rows


def histories(table: pd.DataFrame, evidence: pd.Series | bool = True) -> pd.Series:
    """Each row's history: its device and label, and its host too where hosts that share those differ in speed.

    A host's name alone says nothing, since a CI runner has a new one every night. Only the rows of `evidence` have a
    say, so that a regression which is being judged cannot set its own host apart.
    """
    runs = table[["number", "history", "machine", "card", "header"]].assign(counts=evidence)
    runs = runs.drop_duplicates("number").set_index("number")
    has_one_card = runs.groupby("machine")["card"].transform("nunique") == 1
    runs["host"] = runs["machine"].where(has_one_card, runs["machine"] + " " + runs["card"])
    names, known = runs["history"].copy(), runs[runs["counts"]]
    for name, own in known.groupby("history"):
        if own["host"].nunique() > 1 and own["host"].duplicated().any():
            rows = table.loc[table["number"].isin(own.index) & ~table["too_low"], ["job", "number", "median_ms"]]
            logs = np.log(rows["median_ms"])
            levels = (logs - logs.groupby(rows["job"]).transform("median")).groupby(rows["number"]).median()
            for host, leader in _set_apart(own.assign(level=levels).dropna(subset="level")).items():
                names[(runs["history"] == name) & (runs["host"] == host)] = f"{name} on {leader}"
    return table["number"].map(names)


def _set_apart(runs: pd.DataFrame) -> dict[str, str]:
    """The hosts that are unlike the history's first, each with the first host that it is like."""
    is_recurring = runs["host"].duplicated(keep=False)
    groups, leaders = {"": runs.loc[~is_recurring, "level"]}, {}
    for host, own in runs[is_recurring].groupby("host", sort=False):
        first = own["level"].head(LEAST_HISTORY)
        # One that only follows the others may have come with a regression, so it needs a history of its own first.
        older = {name: levels for name, levels in groups.items() if (levels.index < first.index[0]).any()}
        took_turns = any(levels.index.max() > first.index[0] for levels in older.values())
        is_established = older and len(first) == LEAST_HISTORY and not own["header"].iloc[0].machine.label
        alike = (name for name, levels in older.items() if not _differs(first, levels))
        leader = next(alike, str(host) if took_turns or is_established else "")
        groups[leader] = pd.concat([groups.get(leader), own["level"]]).sort_index()
        leaders[str(host)] = leader
    return {host: leader for host, leader in leaders.items() if leader}


def _differs(own: pd.Series, others: pd.Series) -> bool:
    """Each run is set against the others' nearest in time, so that a change which reached both does not count."""
    gaps = own - others.rolling(3, min_periods=1, center=True).median().reindex(own.index, method="nearest")
    gaps *= np.sign(gaps.median())
    return bool(gaps.median() > _LEAST_GAP and gaps.min() > _LEAST_GAP / 2)
