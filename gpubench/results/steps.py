"""What a run's step is: for each case its fastest usable backend, times its weight. Every total reads this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from gpubench.ops import OPS
from gpubench.results.format import BEST, FAILED, JOINT, MODULE, Run
from gpubench.results.table import Row, header_of, rows_in
from gpubench.units import listing, size_text

DISTURBED_SHARE = 0.1  # of a sum, from which the sum is disturbed too


def counted_in(rows: pd.DataFrame) -> pd.DataFrame:
    """Those whose times a total may hold."""
    return rows[rows["honest_ms"].notna()]


def is_doubted(ms: pd.Series, is_disturbed: pd.Series, whole_ms: float | None = None) -> bool:
    """Whether enough of these times are disturbed to doubt their sum, or the whole that they are part of."""
    return bool(ms[is_disturbed].sum() > DISTURBED_SHARE * (whole_ms or ms.sum()))


def collectives_ms(rows: pd.DataFrame) -> float | None:
    """What the collectives among a step's cases add to it, each by its weight. None if any has no time."""
    ms = (rows["honest_ms"] * rows["weight"])[rows["is_collective"]]
    return None if ms.isna().any() else float(ms.sum())


def fastest(rows: pd.DataFrame, by: Sequence[str], avoided: pd.Series | bool = False) -> pd.DataFrame:
    """One row for each value of `by`, in their order: the fastest usable, or failing that the least doubtful."""
    doubts = {
        "untimed": rows["median_ms"].isna(),
        "skipped": rows["status"] == "skipped",
        "too_low": rows["too_low"],
        "avoided": avoided,
        "disturbed": rows["disturbed"],
        "ms": rows["median_ms"],
    }
    ranks = pd.DataFrame({"group": rows.groupby(list(by), sort=False).ngroup()} | doubts).reset_index(drop=True)
    return rows.iloc[ranks.sort_values(list(ranks.columns), kind="stable").drop_duplicates("group").index]


def _breaks_a_pair(rows: pd.DataFrame, owner: str) -> pd.Series | bool:
    """A joint time is of both backward passes, so it serves for both or for neither: both if either has no other."""
    if not rows[JOINT].any():
        return False
    layer, has_time = [rows[name] for name in (owner, "layer", "dtype", "batch")], rows["honest_ms"].notna()
    has_own_time = (has_time & ~rows[JOINT]).groupby([*layer, rows["pass"]]).transform("any")
    needs_joint = (has_time & ~has_own_time).groupby(layer).transform("any")
    return rows[JOINT] != needs_joint


def best_rows(rows: pd.DataFrame, owner: str) -> pd.DataFrame:
    """Each owner's fastest backend for a case, and the step measured with those, or else the fastest backend's."""
    is_best = rows["backend"] == BEST
    has_best = is_best.groupby([rows[owner], rows["work"]]).transform("any") if is_best.any() else is_best
    rows = rows[(is_best | ~has_best) & (rows["backend"] != MODULE)]
    return fastest(rows, [owner, "layer", "work"], _breaks_a_pair(rows, owner))


@dataclass(frozen=True)
class Total:
    """One step of a run, on one backend or on the best for each case."""

    backend: str
    step: str
    run: Run
    cases: pd.DataFrame
    whole: Row | None  # its row as one launch, if that was tried

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.backend, self.step)))

    @cached_property
    def timed(self) -> pd.DataFrame:
        timed = counted_in(self.cases)
        return timed.assign(step_ms=timed["median_ms"] * timed["weight"])

    @cached_property
    def lacking(self) -> int:
        """The passes of the suite's step that it has no row for, as --layer and --pass leave them out."""
        layers = (layer for layer in self.run.suite.layers if not layer.get("aside"))
        layers = (layer for layer in layers if layer.get("step_name") in (None, self.step))
        listed = {(layer.get("name"), name) for layer in layers for name in layer.get("passes", ())}
        return len(listed - set(zip(self.cases["layer"], self.cases["pass"], strict=True)))

    @property
    def wanted(self) -> int:
        return len(self.cases) + self.lacking

    @property
    def is_whole(self) -> bool:
        return len(self.timed) == self.wanted and self.run.complete and not self.run.imported

    @property
    def sum_ms(self) -> float:
        return float(self.timed["step_ms"].sum()) or math.nan

    @cached_property
    def launched(self) -> pd.DataFrame:
        """The cases that one device can run as one launch: all but the collectives."""
        return self.cases[~self.cases["is_collective"]]

    @cached_property
    def collectives_ms(self) -> float | None:
        """0 if it has none. None if any has no time, and so communication is left out."""
        return collectives_ms(self.cases)

    @property
    def lacks_only_collectives(self) -> bool:
        has_the_rest = len(counted_in(self.launched)) == len(self.launched) and not self.lacking
        return self.collectives_ms is None and has_the_rest and self.run.complete

    @property
    def launch_ms(self) -> float | None:
        """As it was measured, which is without its collectives."""
        return self.whole["honest_ms"] if self.whole and self.whole["honest_ms"] > 0 else None

    @property
    def measured_ms(self) -> float | None:
        """Its launch and its collectives, one after the other."""
        return self.launch_ms and self.launch_ms + (self.collectives_ms or 0)

    @property
    def ms(self) -> float:
        """As it was measured, or else as a sum."""
        return self.measured_ms or self.sum_ms

    @cached_property
    def disturbing(self) -> pd.DataFrame:
        """The disturbed cases whose times are in `ms`, if they are enough to doubt it."""
        added = self.timed[self.timed["is_collective"]] if self.measured_ms else self.timed
        return added[added["disturbed"] & is_doubted(added["step_ms"], added["disturbed"], self.ms)]

    @property
    def is_disturbed(self) -> bool:
        return bool(len(self.disturbing) or (self.measured_ms and self.whole and self.whole["disturbed"]))

    @cached_property
    def misfit(self) -> str | None:
        """Why the device could not hold the model itself, though it holds each case, if it could not."""
        cases, memory_bytes = self.cases, self.run.device.memory_bytes
        weights, is_gradient = cases["weight_bytes"] * cases["repeat"], cases["pass"] == "coefficient"
        held = {"weights": weights[~is_gradient].sum()}
        if held["weights"] <= memory_bytes:
            held |= {"gradients": weights[is_gradient].sum(), "cache": (cases["cache_bytes"] * cases["repeat"]).sum()}
        if not memory_bytes or sum(held.values()) <= memory_bytes:
            return None
        sizes = listing([f"{size_text(size)} of {what}" for what, size in held.items() if size])
        return f"The model's {sizes} do not fit in this device's {size_text(memory_bytes)}"

    @property
    def unit(self) -> str:
        has_images = any("channels" in shape.get("input", ()) for shape in self.cases["shape"])
        return "images" if has_images else "tokens" if self.cases["tokens"].notna().any() else "samples"

    @property
    def has_failed(self) -> bool:
        """As one launch."""
        return self.whole is not None and self.whole["status"] in FAILED

    @property
    def has_a_rate(self) -> bool:
        """A total that lacks a case or a product would make a rate look better than it is."""
        left_out = self.run.suite.left_out
        return self.is_whole and not (left_out and left_out.products) and not self.misfit and not self.has_failed

    def rate(self, ms: float) -> float | None:
        """Its images, tokens or samples a second, if it takes this long."""
        batches = self.cases.loc[[not (op in OPS and OPS[op].stands_alone) for op in self.cases["op"]], "batch"]
        if not (ms > 0 and self.has_a_rate and batches.nunique() == 1):
            return None
        amounts = self.cases["tokens"].dropna() if self.unit == "tokens" else batches
        return float(1e3 * amounts.iloc[0] / ms)


def totals(table: pd.DataFrame) -> list[Total]:
    """For each step of one run: the best of each case if several kernels ran, and then each kernel's own."""
    found, run, best = [], header_of(table), best_rows(table, "device")
    wholes = {(row["step"], row["backend"]): row for row in rows_in(table[table["is_step"]])}
    wholes |= {(row["step"], BEST): row for row in rows_in(best[best["is_step"]])}
    for step, cases in table[table["in_step"]].groupby("step", sort=False):
        # Collectives have a backend to themselves, and are part of every other's step.
        in_all = cases["is_collective"] & (not cases["is_collective"].all())
        kernels = dict(list(cases[~in_all].groupby("implementation", sort=False)))
        own = {str(name): cases[in_all | (cases["implementation"] == name)] for name in kernels}
        ran = {str(name): own[str(name)] for name, rows in kernels.items() if rows["median_ms"].notna().any()}
        first = {BEST: best[best["in_step"] & (best["step"] == step)]} if len(ran) > 1 else ran
        found += [Total(name, str(step), run, rows, wholes.get((step, name))) for name, rows in (first | own).items()]
    return found


def leading(every: Sequence[Total]) -> list[Total]:
    """The one total of each step."""
    return [total for at, total in enumerate(every) if not at or every[at - 1].step != total.step]
