"""What a result says of padding, of sparsity and of its losses."""

import itertools
import math
from collections.abc import Iterator, Sequence

import pandas as pd

from gpubench.report.figures import doubted, number, percent, ratio
from gpubench.report.page import Cell, Table
from gpubench.report.steps import by_kernel
from gpubench.report.wording import SHORT_PASS
from gpubench.results.steps import Total, counted_in
from gpubench.units import figure_text


def padding_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """For each step over sequences, padded and bucketed: a mean batch's time, its useful tokens and its waste."""
    rows, frame = [], frame.assign(step_ms=frame["step_ms"].mask(frame["too_low"]))
    for title, part in by_kernel(frame):
        padded = part[part["in_step"]]
        sequences, others = padded.dropna(subset=["tokens"]), padded[padded["tokens"].isna()]
        if sequences.empty:
            continue
        first, bucketed = sequences.iloc[0], part[part["variant_of"].isin(sequences["layer"])]
        # Buckets of some layers alone would not be the same work.
        batchings = {"padded": sequences}
        if set(bucketed["variant_of"]) == set(sequences["layer"]):
            batchings["bucketed"] = bucketed
        for batching, cases in batchings.items():
            cases = cases.fillna({"batch_share": 1.0, "variant_of": cases["layer"]})
            ms = (cases["step_ms"] * cases["batch_share"]).sum(skipna=False) + others["step_ms"].sum(skipna=False)
            inputs = cases[(cases["variant_of"] == first["layer"]) & (cases["pass"] == first["pass"])]
            shares = inputs["batch_share"] / inputs["batch_share"].sum()
            tokens = (shares * inputs["tokens"]).sum()
            slots = (shares * inputs["batch"] * [shape["input"]["steps"] for shape in inputs["shape"]]).sum()
            shape = f"{first['batch']}x{first['shape']['input']['steps']}"
            figures = ms, tokens, 1e3 * tokens / (ms or math.nan), 1 - tokens / slots
            rows.append([title, shape, batching, *figures, part["disturbed"].any()])
    return pd.DataFrame(rows, columns=["step", "shape", "batching", "ms", "tokens", "tokens_s", "padding", "disturbed"])


def _padding(totals: Sequence[Total], frame: pd.DataFrame) -> Iterator[Table]:
    rows: list[list[Cell | str]] = []
    rated, found = {total.title for total in totals if total.has_a_rate}, padding_frame(frame)
    for row in found[found["step"].isin(rated)].to_dict("records") if found["padding"].any() else ():
        if row["batching"] == "padded":
            padded_rate = row["tokens_s"]
        gain = ratio(row["tokens_s"] / padded_rate if row["batching"] == "bucketed" else None, "strong")
        figures = number(row["ms"]), number(row["tokens_s"], tone="strong"), percent(row["padding"])
        rows.append([row["step"], row["shape"], row["batching"], *figures, doubted(gain, row["disturbed"])])
    if rows:
        headers = ["backend", "batch", "batching", ">sum ms", ">useful tokens/s", ">lost to padding", ">gain"]
        has_buckets = any(row[2] == "bucketed" for row in rows)
        caption = "layer@N is a batch from the bucket of up to N steps, weighted by how often it occurs."
        yield Table("sequences", headers, rows, caption if has_buckets else "")


def crossover(times_ms: list[tuple[float, float]], dense_ms: float) -> str:
    """Where the dense kernel overtakes, from (density, ms) in rising density."""
    if times_ms[-1][1] <= dense_ms:
        return f"sparse is still faster at a density of {100 * times_ms[-1][0]:.3g}%"
    for (low, low_ms), (high, high_ms) in reversed(list(itertools.pairwise(times_ms))):
        if low_ms <= dense_ms:
            density = low + (high - low) * (dense_ms - low_ms) / (high_ms - low_ms)
            return f"dense becomes faster above a density of about {100 * density:.2g}%"
    return f"dense is already faster at a density of {100 * times_ms[0][0]:.3g}%"


def _density_tables(layer: str, title: str, cases: pd.DataFrame) -> list[Table]:
    """One, if the layer was timed dense and at some lower density."""
    times = cases.pivot_table("median_ms", ["density", "layer"], "pass", sort=False).dropna().sort_index()
    if len(times) < 2 or times.index[-1][0] != 1:
        return []
    sums = list(zip(times.index.get_level_values("density"), times.sum(axis=1), strict=True))
    dense_ms, disturbed = sums[-1][1], set(cases.loc[cases["disturbed"], "layer"])
    rows: list[list[Cell | str]] = []
    for (density, name), each in zip(times.index, times.to_numpy(), strict=True):
        gain = doubted(ratio(dense_ms / each.sum(), "strong"), disturbed & {name, layer})
        rows.append([name, percent(density, 2), *map(number, each), gain])
    headers = ["layer", ">density", *(f">{SHORT_PASS[name]} ms" for name in times.columns), ">over dense"]
    caption = f"{layer}: {crossover(sums[:-1], dense_ms)}{', by shared or noisy times' if disturbed else ''}."
    return [Table(f"{layer} by density: {title}", headers, rows, caption)]


def _by_density(frame: pd.DataFrame) -> Iterator[Table]:
    for title, part in by_kernel(counted_in(frame)):
        timed = part[(part["pass"] != "gradient") & part["batch_share"].isna()].fillna({"density": 1.0})
        for layer in timed["variant_of"].dropna().unique():
            yield from _density_tables(layer, title, timed[(timed["layer"] == layer) | (timed["variant_of"] == layer)])


def variant_tables(totals: Sequence[Total], frame: pd.DataFrame) -> list[Table]:
    return [*_padding(totals, frame), *_by_density(frame)]


def loss_lines(frame: pd.DataFrame) -> list[Cell]:
    """A line for each loss, to seven digits so that backends can be seen to agree."""
    lines = []
    for row in frame[frame["variant_of"].isna()].dropna(subset=["loss"]).to_dict("records"):
        figures = [f"{name} {row[name]:.7g}" for name in ("loss", "perplexity") if math.isfinite(row[name])]
        if math.isfinite(row["edit_distance"]):
            figures.append(f"best path's edit distance {figure_text(row['edit_distance'])}")
        lines.append(Cell(f"{row['layer']} on {row['implementation']}: {', '.join(figures)}.", "dim"))
    return lines
