"""A sweep as one table and one curve, with a column and a line for each backend or device."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from gpubench.report import charts
from gpubench.report.page import Cell, Chart, Table, number
from gpubench.report.wording import SHORT_PASS, time_text
from gpubench.suite.sweeps import short_names
from gpubench.units import listing, rate_text


@dataclass(frozen=True)
class Sweep:
    title: str
    names: list[str]  # of the sizes that vary
    ms: pd.DataFrame  # a row a point, and a column a line. NaN where any of the point's cases has no time
    flops: pd.Series  # of each point
    passes: list[str]

    @property
    def gflop_s(self) -> pd.DataFrame:
        return self.ms.rdiv(self.flops, axis=0) / 1e6

    def table(self) -> Table:
        rates, several = self.gflop_s, len(self.ms.columns) > 1
        headers = [f">{f'{line} ' * several}{unit}" for unit in ("ms", "GFLOP/s") for line in self.ms.columns]
        rows: list[list[Cell | str]] = [
            [
                *(Cell(str(size), value=size) for size in point),
                *(number(ms, tone="strong" if ms == times.min() else "") for ms in times),
                *map(number, each),
            ]
            for point, (_, times), each in zip(self.ms.index, self.ms.iterrows(), rates.to_numpy(), strict=True)
        ]
        caption = f"A time is the sum over these passes: {', '.join(self.passes)}." * (len(self.passes) > 1)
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
        text = (
            f"From {at(first)} to {at(last)} the time goes from {time_text(best.iloc[0])} to {time_text(best.iloc[-1])}"
        )
        return f"{text}; the rate is highest at {at(peak)}, {rate_text(rates.max())}." if rates.max() else f"{text}."


def is_swept(frame: pd.DataFrame) -> pd.Series:
    return frame["sweep"].map(bool).astype(bool)


def sweeps_of(cases: pd.DataFrame, lines: pd.Series) -> Iterator[Sweep]:
    """Finds the sweeps among cases, each of which belongs to one of the lines."""
    counts = cases["count"].where(cases["repeat"] > 0, 1)
    ms = cases["median_ms"].mask(cases["too_low"]) * counts
    frame = cases.assign(line=lines, ms=ms, flops=cases["flops"] * cases["repeat"].clip(lower=1))
    frame = frame[frame["variant_of"].isna() | is_swept(frame)]
    frame = frame.assign(layer=frame["variant_of"].fillna(frame["layer"]), ran=frame["status"] != "skipped")
    # A case that is skipped at only some points stays, so that those points get no time.
    frame = frame[frame.groupby(["layer", "pass", "dtype"])["ran"].transform("any").astype(bool)]
    if frame.empty:
        return
    varies = frame.groupby("layer")[["batch", "dtype"]].transform("nunique") > 1
    if varies["dtype"].any():
        frame = frame.assign(line=frame["line"] + " " + frame["dtype"])
    points = [
        sweep | ({"batch": batch} if is_varied else {})
        for sweep, batch, is_varied in zip(frame["sweep"], frame["batch"], varies["batch"], strict=True)
    ]
    sizes, values = (
        pd.Series([tuple(side(point)) for point in points], frame.index) for side in (dict.keys, dict.values)
    )
    frame = frame.assign(sizes=sizes, point=values)
    for _, part in frame[frame["sizes"].map(bool)].groupby("sizes", sort=False):
        if part["point"].nunique() > 1:
            yield _sweep(part)


def _sweep(part: pd.DataFrame) -> Sweep:
    names = list(short_names(dict.fromkeys(part["sizes"].iloc[0], 0)).values())
    cases = (
        part.drop_duplicates(["point", "layer", "pass", "dtype"]).groupby(["point", "layer", "pass"])["flops"].first()
    )
    wanted, sums = cases.groupby("point").size(), part.groupby(["point", "line"], sort=False)["ms"]
    # A line that lacks any of a point's cases would look the faster for it.
    ms = sums.sum().unstack().where(sums.count().unstack().ge(wanted, axis=0))[list(part["line"].unique())]
    ms = ms.reindex(pd.Index(sorted(ms.index), tupleize_cols=False)).dropna(axis=1, how="all")
    flops = pd.Series(cases.groupby("point").sum().to_numpy(), ms.index)
    layers, passes = list(part["layer"].unique()), [name for name in SHORT_PASS if name in {*part["pass"]}]
    return Sweep(f"{listing(layers)} by {' and '.join(names)}", names, ms, flops, passes)
