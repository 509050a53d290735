"""Tables of convolutions, products, attention or recurrent layers, a row each, with or without published times."""

import re
from collections.abc import Callable
from typing import Any

from gpubench.errors import blaming
from gpubench.importers.columns import best_kind, columns_of
from gpubench.importers.found import Found, Published
from gpubench.importers.table import Sheet, column_name, read_table
from gpubench.ops import OPS, PASSES, Attention, Case, Conv, Image, Matmul, Op, Sequences
from gpubench.suite.names import choose, dtype_name, pass_name
from gpubench.suite.schema import validate

_DTYPES = {"f32": "float32", "f16": "float16", "single": "float32", "xf32": "tf32"}
_FLAGS = dict.fromkeys(("1", "t", "true", "yes"), True) | dict.fromkeys(("0", "n", "f", "false", "no"), False)
_NO_TIME = ("", "-", "n/a", "na", "nan", "#n/a")


class _Row:
    def __init__(self, table: Sheet, columns: dict[str, int], cells: list[str]) -> None:
        if len(cells) > len(table.headings):
            hint = "a decimal comma needs quotes, or semicolons between the cells"
            raise ValueError(f"it has {len(cells)} cells, but the header has {len(table.headings)}; {hint}")
        self.table, self._columns, self._cells = table, columns, cells

    def text(self, column: str) -> str:
        at = self._columns.get(column, len(self._cells))
        return self._cells[at] if at < len(self._cells) else ""

    def read(self, column: str, convert: Callable[[str], Any], default: Any = None) -> Any:
        if column not in self._columns:
            return default
        with blaming(self.table.headings[self._columns[column]]):
            if not self.text(column):
                raise ValueError("the cell is blank or missing")
            return convert(self.text(column))

    def whole(self, column: str, default: int | None = None) -> Any:
        return self.read(column, self.table.whole, default)

    def flag(self, column: str) -> bool:
        return bool(self.read(column, lambda cell: _FLAGS[choose("flag", re.sub(r"[.,]0$", "", cell), _FLAGS)]))


def _conv(row: _Row) -> Op:
    image = validate(Image, {"channels": row.whole("c"), "height": row.whole("h"), "width": row.whole("w")})
    pairs = {"kernel": ("filter", 1), "padding": ("pad", 0), "stride": ("stride", 1), "dilation": ("dilation", 1)}
    fields = {key: [row.whole(f"{pair}_{axis}", default) for axis in "hw"] for key, (pair, default) in pairs.items()}
    counts = {"batch": row.whole("n", 1), "filters": row.whole("k"), "groups": row.whole("groups", 1)}
    conv = validate(Conv, {"input": image, **fields, **counts, "bias": row.flag("bias")})
    for axis, size in (("h", conv.output.height), ("w", conv.output.width)):
        # Some tables, as DeepBench's, leave out the rounding of a strided size.
        if abs((given := row.read(f"out_{axis}", row.table.real, size)) - size) >= 1:
            raise ValueError(
                f"the output's {axis} is given as {given:g}, but the input, filter, stride and padding make it {size}"
            )
    return conv


def _gemm(row: _Row) -> Op:
    flags = {
        f"transpose_{side}": row.flag(f"{side}_t") or row.text(f"{side}_operand").endswith(":column") for side in "ab"
    }
    sparsity = row.read("sparsity", lambda cell: row.table.real(cell.rstrip("% ")) / (100 if "%" in cell else 1), 0)
    if sparsity >= 1:
        raise ValueError(f"sparsity: expected a share under 1, such as 0.95 or 95%, got {sparsity:g}")
    sizes = {name: row.whole(name, 1) for name in ("m", "n", "k", "count")}
    return validate(Matmul, {**sizes, **flags, "density_a": round(1 - sparsity, 12)})


def _rnn(row: _Row) -> Op:
    kind = row.read(
        "cell", lambda cell: choose("cell", cell, ("rnn", "lstm", "gru"), {"vanilla": "rnn", "tanh": "rnn"})
    )
    source = validate(
        Sequences, {"steps": row.whole("timesteps"), "features": row.whole("features", row.whole("hidden"))}
    )
    fields = {"input": source, "batch": row.whole("batch"), "units": row.whole("hidden")}
    return validate(OPS[kind], fields | {"direction": "both" if row.flag("bidirectional") else "forward"})


def _attention(row: _Row) -> Op:
    """Fields at their defaults are left out, as a suite would leave them, so that the times join its own."""
    heads, steps = row.whole("heads"), row.whole("queries")
    source = validate(Sequences, {"steps": steps, "features": heads * row.whole("head_size")})
    usual = {"kv_heads": heads, "keys": steps, "window": 0}
    given = {name: size for name, default in usual.items() if row.text(name) and (size := row.whole(name)) != default}
    fields = {"input": source, "batch": row.whole("batch", 1), "heads": heads, "causal": row.flag("causal")}
    return validate(Attention, fields | given)


_MAKERS = {"conv": _conv, "gemm": _gemm, "attention": _attention, "rnn": _rnn}


def _dtype(row: _Row) -> str:
    """fp16_mixed and fp16_pseudo both keep 16 bits and sum in 32. hipBLASLt writes f16_r, and CUTLASS f16:nhwc."""

    def named(cell: str) -> str:
        name = re.sub(r"^torch_|_(mixed|pseudo|r)$", "", column_name(cell.partition(":")[0]))
        return dtype_name(_DTYPES.get(name, name))

    return str(row.read("precision", named) or row.read("a_operand", named) or "float32")


def _passes(row: _Row, op: Op, columns: dict[str, int]) -> tuple[str, ...] | None:
    if chosen := row.read("pass", pass_name):
        return (chosen,)
    if isinstance(op, Attention) and "forward" in columns and "gradient" not in columns:
        return ("forward",)
    return ("forward",) if row.text("set").lower().startswith("inference") and len(op.passes) > 1 else None


def _times(row: _Row, op: Op) -> list[Published]:
    times = {name: row.read(name, row.table.real) for name in PASSES if row.text(name).lower() not in _NO_TIME}
    if not row.text("device"):
        raise ValueError("the device is blank")
    if not all(times.values()):
        raise ValueError("a time of zero cannot be compared; leave it blank")
    dtype = _dtype(row)
    return [
        Published(row.text("device"), Case(op, name, dtype), ms, row.text("precision")) for name, ms in times.items()
    ]


def read_shapes(text: str, has_batch: bool = False) -> Found:
    """Reads a table's rows as layers, with any published times. `has_batch` says that --batch was given."""
    table, found = read_table(text, lambda headings: best_kind(headings)[0]), Found()
    kind, columns = columns_of(table)
    if kind == "conv" and "n" not in columns and not has_batch:
        found.note("The table has no batch, so it was taken as 1; --batch sets it.")
    if table.commented_out:
        found.left_out["a row that is commented out"] = table.commented_out
    if unused := [heading or "(no heading)" for at, heading in enumerate(table.headings) if at not in columns.values()]:
        found.note(f"Columns not used: {', '.join(unused)}")
    timed: set[tuple[Op, str]] = set()
    for line, cells in table.rows:
        with blaming(f"line {line}"):
            if column_name(cells[0]) in ("total", "totals", "sum", "mean", "average"):
                raise ValueError(f"'{cells[0]}' looks like a row of totals rather than a layer; remove or rename it")
            row = _Row(table, columns, cells)
            op = _MAKERS[kind](row)
            if "device" in columns:
                found.times += _times(row, op)
                if (op, _dtype(row)) in timed:  # another device's row for the same layer
                    continue
                timed.add((op, _dtype(row)))
            name = row.text("name") or f"{row.text('set') or op.name}-{len(found.layers) + 1}"
            if row.whole("repeat", 1) < 1:
                raise ValueError("repeat: must be at least 1")
            found.add(name, op, row.whole("repeat", 1), _passes(row, op, columns), _dtype(row))
    return found
