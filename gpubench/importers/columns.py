"""Which of a table's columns say what: the headings that people and tools give them."""

import re

from gpubench.importers.table import Sheet, column_name
from gpubench.ops import PASSES

_PAIRS = ("filter", "pad", "stride", "dilation")  # which have a column for each axis
_INPUT, _OUTPUT = "input in ifmap image", "output out ofmap"
_FILTER, _PAD = "filter kernel kernel_size filter_size", "pad padding pads"
_STRIDE, _DILATION = "stride strides", "dilation dilations"
_AXES = {"h": ("h", "height", "y"), "w": ("w", "width", "x")}


def _along(words: str, axis: str) -> str:
    """A size's headings for one axis, such as pad_h, padh, hpad and h_pad."""
    forms = (f"{word}_{end} {word}{end} {end}{word} {end}_{word}" for word in words.split() for end in _AXES[axis])
    return " ".join(forms)


# For each kind of table, the headings that a column may have. One that starts with "?" is optional.
# A heading that stands under both axes, such as stride, gives both.
_COLUMNS = {
    "conv": {
        "w": f"w width iw {_along(_INPUT, 'w')}",
        "h": f"h height ih {_along(_INPUT, 'h')}",
        "c": "c channels in_channels input_channels cin c_in ic",
        "?n": "n batch batch_size batchsize mb b",
        "k": "k filters out_channels output_channels num_filter num_filters cout c_out oc",
        "filter_h": f"r fh {_FILTER} {_along(f'{_FILTER} k', 'h')}",
        "filter_w": f"s fw {_FILTER} {_along(f'{_FILTER} k', 'w')}",
        "?pad_h": f"ph {_PAD} {_along(_PAD, 'h')}",
        "?pad_w": f"pw {_PAD} {_along(_PAD, 'w')}",
        "?stride_h": f"u sh {_STRIDE} {_along(_STRIDE, 'h')}",
        "?stride_w": f"v sw {_STRIDE} {_along(_STRIDE, 'w')}",
        "?dilation_h": f"{_DILATION} {_along(_DILATION, 'h')}",
        "?dilation_w": f"{_DILATION} {_along(_DILATION, 'w')}",
        "?out_h": f"p oh {_along(_OUTPUT, 'h')}",
        "?out_w": f"q ow {_along(_OUTPUT, 'w')}",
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
_MOST_COLUMNS = 1000  # that are looked at
# Headings that would change the work, with the values under them that do not.
_WOULD_MATTER = {
    r"pad|window": {"", "0"},
    r"trans(?!fer|form)|bidir|deconv|causal|mask": {"", "0", "n", "f", "no", "false"},
    r"stride(?!_?[a-e]$)|dilat|group|batch|density|depth|^d$|^t$|directions|layers": {"", "0", "1", "n", "false"},
}


def _places(kind: str, headings: list[str]) -> dict[str, list[int]]:
    names = [column_name(heading) for heading in headings[:_MOST_COLUMNS]]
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
    if lone := [pair for pair in _PAIRS if (f"{pair}_h" in columns) != (f"{pair}_w" in columns)]:
        raise ValueError(f"it has only one of the columns {lone[0]}_h and {lone[0]}_w")
    if not ("device" in columns and columns.keys() & {*PASSES}):  # times of no device, or a device with no times
        columns = {name: at for name, at in columns.items() if name not in (*PASSES, "device")}
    for name, at in zip(("a_operand", "b_operand"), operands, strict=False):
        columns[name] = at
    _require_harmless(table, [at for at in range(len(headings)) if at not in columns.values()])
    return kind, columns


def _require_harmless(table: Sheet, unused: list[int]) -> None:
    for at in unused[:_MOST_COLUMNS]:
        for pattern, harmless in _WOULD_MATTER.items():
            values = (cells[at].lower() for _, cells in table.rows if at < len(cells))
            if re.search(pattern, column_name(table.headings[at])) and not harmless.issuperset(values):
                raise ValueError(
                    f"the column {table.headings[at]!r:.60} seems to change the work, but it is not one that is read. "
                    "Give it a heading from docs/importing.md, or remove it"
                )
