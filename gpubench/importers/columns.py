"""Which of a table's columns say what: the headings that people and tools give them."""

import re

from gpubench.importers.table import Sheet, column_name
from gpubench.ops import PASSES

PAIRS = {
    "filter": "filter kernel kernel_size filter_size k",
    "pad": "pad padding pads",
    "stride": "stride strides",
    "dilation": "dilation dilations",
}

_AXES = {"h": ("h", "height", "y"), "w": ("w", "width", "x")}


def _along(words: str, axis: str, alone: bool = False) -> str:
    """A size's headings for one axis, and with `alone`, those that stand for both."""
    forms = [f"{word}_{end} {word}{end} {end}{word} {end}_{word}" for word in words.split() for end in _AXES[axis]]
    return " ".join([*forms, *(word for word in words.split() if alone and word != "k")])


# For each kind of table, the headings that a column may have. One that starts with "?" is optional.
_COLUMNS = {
    "conv": {
        **{axis: f"{axis} {_AXES[axis][1]} i{axis} {_along('input in ifmap image', axis)}" for axis in "wh"},
        "c": "c channels in_channels input_channels cin c_in ic",
        "?n": "n batch batch_size batchsize mb b",
        "k": "k filters out_channels output_channels num_filter num_filters cout c_out oc",
        **{
            f"{'' if pair == 'filter' else '?'}{pair}_{axis}": _along(words, axis, alone=True)
            + {"filterh": " r fh", "filterw": " s fw", "strideh": " u sh", "stridew": " v sw"}.get(pair + axis, "")
            + {"padh": " ph", "padw": " pw"}.get(pair + axis, "")
            for pair, words in PAIRS.items()
            for axis in "hw"
        },
        **{f"?out_{axis}": f"o{axis} {letter} {_along('output out ofmap', axis)}" for axis, letter in ("hp", "wq")},
        "?groups": "groups group g group_count num_groups",
        "?bias": "bias has_bias",
        "?pass": "conv_kind pass",
        "?forward": "fwd_ms forward_ms",
        "?gradient": "bwd_data_ms gradient_ms",
        "?coefficient": "bwd_filter_ms coefficient_ms",
    },
    "gemm": {
        "m": "m",
        "n": "n",
        "k": "k",
        "?a_t": "a_t transpose_a transposea transa trans_a a_transpose ta op_a opa",
        "?b_t": "b_t transpose_b transposeb transb trans_b b_transpose tb op_b opb",
        "?sparsity": "sparsity",
        "?count": "count b batch batches batch_count batchcount batch_size batchsize",
        "?forward": "time_ms ms",
    },
    "attention": {
        "queries": "queries q_len seq_len_q seqlen_q query_length",
        "heads": "heads num_heads n_heads nheads",
        "head_size": "head_dim head_size headdim",
        "?batch": "batch batch_size b",
        "?keys": "keys kv_len seq_len_k seq_len_kv seqlen_k key_length",
        "?kv_heads": "kv_heads num_kv_heads num_key_value_heads",
        "?causal": "causal is_causal",
        "?window": "window sliding_window",
        "?forward": "time_ms ms fwd_ms forward_ms",
        "?gradient": "bwd_ms gradient_ms",
    },
    "rnn": {
        "hidden": "hidden hidden_units hidden_size units",
        "batch": "batch batch_size n",
        "timesteps": "timesteps time_steps steps seq_len seq_length sequence_length",
        "cell": "cell type",
        "?features": "features input_size",
        "?bidirectional": "bidirectional",
        "?forward": "fwd_ms forward_ms",
    },
}
_COMMON = {
    "?set": "set",
    "?name": "name layer layer_name",
    "?repeat": "repeat",
    "?device": "device gpu",
    "?precision": "precision dtype data_type datatype a_type gemm_dtype",
}
# CUTLASS describes an operand in a column of its own, as in f16:nhwc.
_OPERAND = re.compile(r"[a-z]+[0-9]+\w*:[a-z]\w*")
# Headings that would change the work, with the values under them that do not.
_WOULD_MATTER = {
    r"pad|window": {"", "0"},
    r"trans(?!fer|form)|bidir|deconv|causal|mask": {"", "0", "n", "f", "no", "false"},
    r"stride(?!_?[a-e]$)|dilat|group|batch|density|depth|^d$|^t$|directions|layers": {"", "0", "1", "n", "false"},
}


def _places(kind: str, headings: list[str]) -> dict[str, list[int]]:
    names = [column_name(heading) for heading in headings[:1000]]
    columns = (_COLUMNS[kind] | _COMMON).items()
    return {column: [at for at, name in enumerate(names) if name in words.split()] for column, words in columns}


def best_kind(headings: list[str]) -> tuple[int, str]:
    """How many of the headings are known, for the kind of table that knows the most."""
    return max((len({at for found in _places(kind, headings).values() for at in found}), kind) for kind in _COLUMNS)


def columns_of(table: Sheet) -> tuple[str, dict[str, int]]:
    """The table's kind, and the place of each column that is used."""
    first = table.rows[0][1] if table.rows else []
    operands = [at for at, cell in enumerate(first[: len(table.headings)]) if _OPERAND.fullmatch(cell)]
    headings = ["" if at in operands else heading for at, heading in enumerate(table.headings)]
    known, kind = best_kind(headings)
    if known < 2:
        raise ValueError(
            "not an ONNX model, a benchdnn list, or a table with a header of conv, GEMM, attention or RNN columns"
        )
    places = _places(kind, headings)
    if missing := [column for column, found in places.items() if not found and not column.startswith("?")]:
        raise ValueError(f"it looks like a table of {kind} shapes, but has no column {', '.join(missing)}")
    if twice := [found for found in places.values() if len(found) > 1]:
        raise ValueError(f"the columns {' and '.join(headings[at] for at in twice[0])} say the same thing")
    columns = {column.lstrip("?"): found[0] for column, found in places.items() if found}
    if lone := [pair for pair in PAIRS if (f"{pair}_h" in columns) != (f"{pair}_w" in columns)]:
        raise ValueError(f"it has only one of the columns {lone[0]}_h and {lone[0]}_w")
    if not ("device" in columns and columns.keys() & {*PASSES}):  # times of no device, or a device with no times
        columns = {name: at for name, at in columns.items() if name not in (*PASSES, "device")}
    for name, at in zip(("a_operand", "b_operand"), operands, strict=False):
        columns[name] = at
    _require_harmless(table, [at for at in range(len(headings)) if at not in columns.values()])
    return kind, columns


def _require_harmless(table: Sheet, unused: list[int]) -> None:
    for at in unused[:1000]:
        for pattern, harmless in _WOULD_MATTER.items():
            values = (cells[at].lower() for _, cells in table.rows if at < len(cells))
            if re.search(pattern, column_name(table.headings[at])) and not harmless.issuperset(values):
                raise ValueError(
                    f"the column {table.headings[at]!r:.60} seems to change the work, but it is not one that is read. "
                    "Give it a heading from docs/importing.md, or remove it"
                )
