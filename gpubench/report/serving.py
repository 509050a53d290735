"""What `llm` found, alone or beside other results: its answer, a row a batch, and where the time goes."""

from collections.abc import Mapping, Sequence

import pandas as pd

from gpubench.analysis.serving import LEFT_OUT, answers, shares_of_time
from gpubench.devices import DeviceInfo
from gpubench.report import charts
from gpubench.report.figures import doubted, is_missing, number, percent
from gpubench.report.page import Cell, Chart, Page, Table, first_rows_first
from gpubench.report.wording import time_text
from gpubench.results.steps import Total, is_doubted, leading, totals
from gpubench.results.table import Row, header_of, rows_in
from gpubench.suite.serving import USABLE_MEMORY, Serving
from gpubench.units import counted, figure_text, size_text

_KERNEL_TIMES = (
    "These are kernel times, with no scheduler or sampling. The first token is that of one prompt read alone. "
    "Each next one is added to the whole batch, half-way through generating. "
    "tokens/s counts the reading of the prompts."
)
_SILENT = "†"
_MOST_LAYERS = 10


def _where(serving: Serving, device: DeviceInfo) -> str:
    if device.kind == "cpu":
        return f"{serving.gpus} CPU processes, {device.name}" if serving.gpus > 1 else f"a CPU, {device.name}"
    return f"{serving.gpus} x {device.name}" if serving.gpus > 1 else f"one {device.name}"


def _opening(serving: Serving, device: DeviceInfo) -> str:
    where = _where(serving, device)
    return f"{serving.model} in {serving.precision} on {where}: the weights take {size_text(serving.weight_bytes)}."


def _best(frame: pd.DataFrame) -> Row | None:
    """The batch with the most tokens a second, or failing a rate the first with its times."""
    timed = frame.dropna(subset=["first_token_ms", "token_ms"]).sort_values(
        "tokens_per_s", ascending=False, kind="stable"
    )
    return rows_in(timed)[0] if len(timed) else None


def _doubts(row: Row) -> str:
    doubts = {
        "communication is left out": row["communication"] == LEFT_OUT,
        "from sums of cases": not row["measured"],
        "shared or noisy": not row["usable"],
        "without some of the model's products": is_missing(row["tokens_per_s"]),
    }
    words = [text for text, applies in doubts.items() if applies]
    return f" ({'; '.join(words)})" if words else ""


def answer_text(serving: Serving, device: DeviceInfo, frame: pd.DataFrame, is_selection: bool) -> str:
    if (row := _best(frame)) is None:
        cause = "--layer left some of its layers out" if is_selection else "some of its layers have no usable one"
        return f"{_opening(serving, device)} There are no times for a whole answer, since {cause}."
    text = f"At batch {row['batch']}, the first token comes after {time_text(row['first_token_ms'])}"
    text += f" and each next one after {time_text(row['token_ms'])}"
    text += "" if is_missing(row["tokens_per_s"]) else f": {figure_text(row['tokens_per_s'])} tokens/s"
    text += "" if is_missing(row["cost_per_million"]) else f", {figure_text(row['cost_per_million'])} for a million"
    return f"{_opening(serving, device)} {text}{_doubts(row)}."


def _figures(row: Row, names: Sequence[str]) -> list[Cell]:
    marks = (_SILENT if row["communication"] == LEFT_OUT else "") + ("?" if row["usable"] is False else "")
    cells = (number(row[name], tone="strong" if name == "tokens_per_s" else "") for name in names)
    return [cell._replace(text=cell.text + marks) if cell.text else cell for cell in cells]


def _marks(frame: pd.DataFrame) -> list[Cell]:
    lines = []
    if (frame["communication"] == LEFT_OUT).any():
        lines.append(f"{_SILENT} Communication is left out: this is one GPU's share, and its collectives have no time.")
    if frame["measured"].eq(False).any():
        lines.append("Not every step was measured as one launch, so some times are sums of cases.")
    return [Cell(line, "warn") for line in lines]


_COLUMNS = {
    "first_token_ms": ">first token, ms",
    "token_ms": ">next, ms",
    "tokens_per_s": ">tokens/s",
    "cost_per_million": ">a million",
    "vendor_first_token_ms": ">torch first",
    "vendor_token_ms": ">torch next",
}


def batches(serving: Serving, device: DeviceInfo, frame: pd.DataFrame) -> list[Table | Cell]:
    if frame["vendor_token_ms"].equals(frame["token_ms"]):
        frame = frame.assign(vendor_first_token_ms=None, vendor_token_ms=None)
    rows: list[list[Cell | str]] = [
        [
            Cell(f"{row['batch']:,}", value=row["batch"]),
            *_figures(row, list(_COLUMNS)),
            Cell(size_text(row["cache_bytes"]), value=row["cache_bytes"]),
            "" if row["fits"] else Cell("does not fit", "warn"),
        ]
        for row in rows_in(frame)
    ]
    title = f"a prompt of {counted(serving.prompt, 'token')}, and {serving.generate:,} generated"
    fitting = f"The largest batch that fits is {serving.largest_batch:,}" if serving.largest_batch else "No batch fits"
    memory = f"{USABLE_MEMORY:.0%} of {'each' if serving.gpus > 1 else 'the'} device's {size_text(device.memory_bytes)}"
    caption = f"{fitting}: the weights and the cache may take {memory}."
    table = Table(title, [">batch", *_COLUMNS.values(), ">cache", " "], rows, caption, spare=("torch first", "cache"))
    return [table, *_marks(frame)]


def where_time_goes(steps: Sequence[Total]) -> list[Table]:
    if (shares := shares_of_time(steps)).empty:
        return []
    in_doubt = {one.step: is_doubted(one.timed["step_ms"], one.timed["disturbed"]) for one in leading(steps)}
    rows: list[list[Cell | str]] = [
        [str(name), *(doubted(percent(share), in_doubt[str(step)]) for step, share in row.items())]
        for name, row in shares.iterrows()
    ]
    headers = ["layer", *(f">{str(step).removeprefix('decode at ')}" for step in shares)]
    caption = "Shares of the sum of a step's cases. Each batch's step adds one token."
    return [Table("where the time goes", headers, rows, caption, first_rows_first(rows), _MOST_LAYERS)]


def notes(serving: Serving) -> list[Cell]:
    return [Cell(note, "dim") for note in (_KERNEL_TIMES, *serving.notes)]


def speed_curves(frames: Mapping[str, pd.DataFrame]) -> list[Chart]:
    curves = {}
    for name, frame in frames.items():
        if len(timed := frame.dropna(subset="tokens_per_s")):
            is_silent = (timed["communication"] == LEFT_OUT).any()
            curves[f"{name} (communication left out)" if is_silent else name] = timed
    return charts.users_against_total(curves)


def misfit_page(serving: Serving, device: DeviceInfo) -> Page:
    """For a model of which no batch fits, so that nothing was run."""
    frame, batch = answers(serving, []), serving.batches[0]
    cache = f"At batch {batch:,} the cache takes {size_text(batch * serving.cache_bytes)} more, which does not fit"
    blocks = [Cell(f"{_opening(serving, device)} {cache}. {serving.advice}", "bad"), *batches(serving, device, frame)]
    return Page(f"{serving.model} does not fit", frame, [*blocks, *(Cell(note, "dim") for note in serving.notes)])


def answers_of_sides(sides: pd.DataFrame, prices: Mapping[str, float]) -> dict[str, pd.DataFrame]:
    """Those of each side of a comparison that ran `llm`."""
    own = {str(name): rows for name, rows in sides.groupby("side", sort=False)}
    return {
        name: answers(serving, totals(rows), prices.get(name))
        for name, rows in own.items()
        if (serving := header_of(rows).serving)
    }


def side_by_side(frames: Mapping[str, pd.DataFrame]) -> list[Table | Cell]:
    """Each side's answer, and who has the cheapest tokens if they were asked the same question."""
    if not frames:
        return []
    every = pd.concat(frames, names=["side", "place"]).reset_index()
    every = every.dropna(subset=["first_token_ms", "token_ms"], how="all")
    every = every[every["fits"]].sort_values("batch", kind="stable")
    if every.empty:
        return []
    question = ["model", "prompt", "generate"]
    is_one_question, columns = len(every.drop_duplicates(question)) == 1, list(_COLUMNS)[:4]

    def named(row: Row) -> str:
        return f"{row['side']} x{row['gpus']}" if row["gpus"] > 1 else str(row["side"])

    rows: list[list[Cell | str]] = [
        [
            Cell(f"{row['batch']:,}", value=row["batch"]),
            named(row),
            "" if is_one_question else f"{row['model']}, {row['prompt']:,} + {row['generate']:,} tokens",
            *_figures(row, columns),
        ]
        for row in rows_in(every)
    ]
    table = Table("tokens", [">batch", "result", "asked", *(_COLUMNS[name] for name in columns)], rows)
    cheapest = rows_in(every.dropna(subset="cost_per_million").sort_values("cost_per_million").drop_duplicates("side"))
    costs = [
        f"{figure_text(row['cost_per_million'])} on {named(row)} at batch {row['batch']}{_doubts(row)}"
        for row in cheapest
    ]
    lead = [Cell(f"A million tokens cost {', '.join(costs)}.", "strong")] if costs and is_one_question else []
    return [*lead, table, *_marks(every)]
