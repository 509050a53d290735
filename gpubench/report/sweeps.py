"""A sweep as one table and one curve, with a column and a line for each backend or device."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from gpubench.report import charts
from gpubench.report.figures import doubted, number
from gpubench.report.page import Cell, Chart, Table
from gpubench.report.wording import SHORT_PASS, time_text
from gpubench.suite.sweeps import short_names
from gpubench.units import listing, rate_text


@dataclass(frozen=True)
class Sweep:
    title: str
    names: list[str]  # of the sizes that vary
    ms: pd.DataFrame  # a row a point, and a column a line. NaN where any of the point's cases has no time
    disturbed: pd.DataFrame  # for each of those, whether any case of it is
    flops: pd.Series  # of each point
    passes: list[str]

    @property
    def gflop_s(self) -> pd.DataFrame:
        return self.ms.rdiv(self.flops, axis=0) / 1e6

    def table(self) -> Table:
        rates, several = self.gflop_s, len(self.ms.columns) > 1
        lines = [f"{line} " if several else "" for line in self.ms.columns]
        headers = [f">{line}{unit}" for unit in ("ms", "GFLOP/s") for line in lines]
        rows: list[list[Cell | str]] = []
        for at, point in enumerate(self.ms.index):
            times, doubts = self.ms.iloc[at], self.disturbed.iloc[at].tolist()
            figures = [number(ms, tone="strong" if ms == times.min() else "") for ms in times]
            figures += map(number, rates.iloc[at])
            rows.append([*(Cell(str(size), value=size) for size in point), *map(doubted, figures, doubts + doubts)])
        caption = f"A time is the sum over these passes: {', '.join(self.passes)}." if len(self.passes) > 1 else ""
        spare = tuple(header[1:] for header in reversed(headers[len(self.ms.columns) :]))
        return Table(self.title, [*(f">{name}" for name in self.names), *headers], rows, caption, spare=spare)

    def chart(self) -> Chart:
        return charts.sweep(self.title, self.names, self.ms)

    def conclusion(self) -> str:
        best, rates = self.ms.min(axis=1).dropna(), self.gflop_s.max(axis=1).dropna()
        if len(best) < 2:
            return ""

        def at(point: tuple[int, ...]) -> str:
            return ", ".join(f"{name}={size}" for name, size in zip(self.names, point, strict=True))

        (first, *_, last), peak = best.index, rates.index[int(rates.to_numpy().argmax())]
        text = f"From {at(first)} to {at(last)} the time goes from {time_text(best.iloc[0])} to "
        text += time_text(best.iloc[-1])
        text += f"; the rate is highest at {at(peak)}, {rate_text(rates.max())}." if rates.max() else "."
        return f"{text} Some of the times were shared or noisy." if self.disturbed.to_numpy().any() else text


def is_swept(frame: pd.DataFrame) -> pd.Series:
    return frame["sweep"].map(bool).astype(bool)


def sweeps_of(cases: pd.DataFrame, lines: pd.Series) -> Iterator[Sweep]:
    """Finds the sweeps among cases, each of which belongs to one of the lines. Collectives have curves of their own."""
    counts = cases["count"].where(cases["repeat"] > 0, 1)
    ms = cases["honest_ms"] * counts
    frame = cases.assign(line=lines, ms=ms, flops=cases["flops"] * cases["repeat"].clip(lower=1))
    frame = frame[(frame["variant_of"].isna() | is_swept(frame)) & ~frame["is_collective"]]
    frame = frame.assign(layer=frame["variant_of"].fillna(frame["layer"]), ran=frame["status"] != "skipped")
    # A case that is skipped at only some points stays, so that those points get no time.
    frame = frame[frame.groupby(["layer", "pass", "dtype"])["ran"].transform("any").astype(bool)]
    if frame.empty:
        return
    varies = frame.groupby("layer")[["batch", "dtype"]].transform("nunique") > 1
    if varies["dtype"].any():
        frame = frame.assign(line=frame["line"] + " " + frame["dtype"])
    each = zip(frame["sweep"], frame["batch"], varies["batch"], strict=True)
    points = pd.Series([sizes | ({"batch": batch} if is_so else {}) for sizes, batch, is_so in each], frame.index)
    frame = frame.assign(sizes=points.map(tuple), point=points.map(lambda point: tuple(point.values())))
    for _, part in frame[frame["sizes"].map(bool)].groupby("sizes", sort=False):
        if part["point"].nunique() > 1:
            yield _sweep(part)


def _sweep(part: pd.DataFrame) -> Sweep:
    names = list(short_names(dict.fromkeys(part["sizes"].iloc[0], 0)).values())
    cases = part.groupby(["point", "layer", "pass"])["flops"].first()
    wanted, sums = cases.groupby("point").size(), part.groupby(["point", "line"], sort=False)["ms"]
    # A line that lacks any of a point's cases would look the faster for it.
    ms = sums.sum().unstack().where(sums.count().unstack().ge(wanted, axis=0))[list(part["line"].unique())]
    ms = ms.reindex(pd.Index(sorted(ms.index), tupleize_cols=False)).dropna(axis=1, how="all")
    disturbed = part.groupby(["point", "line"])["disturbed"].sum().unstack().reindex_like(ms) > 0
    flops = pd.Series(cases.groupby("point").sum().to_numpy(), ms.index)
    layers, passes = list(part["layer"].unique()), [name for name in SHORT_PASS if name in {*part["pass"]}]
    return Sweep(f"{listing(layers)} by {' and '.join(names)}", names, ms, disturbed, flops, passes)
