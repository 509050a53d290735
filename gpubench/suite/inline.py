"""One layer written in the place of a suite, as in "matmul m=1,8,64 n=4096 k=4096"."""

import re
from itertools import pairwise
from typing import Any

from gpubench.errors import blaming
from gpubench.ops import OPS, Image, Sequences, Vector
from gpubench.suite.names import choose
from gpubench.suite.schema import LayerKeys, refuse_unknown

_INPUT_KEYS = {name for kind in (Image, Vector, Sequences) for name in kind.model_fields}
# A suite takes a plain list for these. Commas anywhere else are a sweep.
_LENGTHS = {"lengths", "key_lengths"}
_LISTS = {"batch", "dtype", "passes", *_LENGTHS, "buckets", "nonzeros", "density_a", "density_b"}
_ALIASES = {"pass": "passes"}
_THOUSANDS = r"\b[1-9]\d{0,2}(,\d{3})+\b"


def is_inline(source: str) -> bool:
    return bool(re.match(r"\s*\w+\s+[\w.]+\s*=", source))


def _may_have_thousands(parts: list[str]) -> bool:
    """Whether some of the commas could be those of 14,336. They are not among sizes that are plainly a series."""
    text = ",".join(parts)
    if not (re.fullmatch(r"[0-9]{1,18}(,[0-9]{1,18})+", text) and re.search(_THOUSANDS, text)):
        return False
    if re.search(r",0\d\d\b", text):
        return True
    sizes = list(map(int, parts))
    is_series = (
        all(size.bit_count() == 1 for size in sizes)
        or all(later == 2 * size for size, later in pairwise(sizes))
        or any(all(size % unit == 0 for size in sizes) for unit in (64, 100))
    )
    is_in_order = sorted(sizes) in (sizes, sizes[::-1])
    return not is_series and (bool(re.fullmatch(_THOUSANDS, text)) or not is_in_order)


def inline_table(source: str) -> dict[str, Any]:
    """As a suite file would give it. The input's fields stand beside the op's, and the batch is 1 unless it is set."""
    word, *settings = re.sub(r"\s+(?=[=,}])|(?<=[=,{])\s+", "", source).split()
    kind = OPS[choose("op", word, OPS)]
    own, layer, source_table = {*kind.model_fields, *LayerKeys.model_fields}, dict[str, Any](), dict[str, Any]()
    for setting in settings:
        written, _, text = setting.partition("=")
        key = _ALIASES.get(written, written.removeprefix("input."))
        with blaming(setting):
            is_braced = text.startswith("{") and text.endswith("}")
            text = text[1:-1] if is_braced else text
            if not all(parts := text.split(",")):
                raise ValueError("expected FIELD=VALUE, or values with commas between them")
            refuse_unknown({key: text}, (own if kind.stands_alone else own | _INPUT_KEYS) - {"op", "input"})
            if not is_braced and _may_have_thousands(parts):
                joined = re.sub(_THOUSANDS, lambda number: number[0].replace(",", ""), text)
                raise ValueError(
                    f"this is ambiguous: write {written}={joined} if the commas mark thousands, "
                    f"or {written}={{{text}}} for a {'list' if key in _LENGTHS else 'sweep'} of {len(parts)} values"
                )
            table = layer if key in own else source_table
            if key in table:
                raise ValueError(f"{key} is set twice")
        if len(parts) == 1 and key not in _LENGTHS:
            table[key] = text
        else:
            table[key] = parts if key in _LISTS else {"sweep": parts}
    if not (kind.stands_alone or source_table):
        raise ValueError(f"{kind.name} needs its input: channels, height and width; features; or steps and features")
    defaults = {"name": kind.name} | ({} if kind.stands_alone else {"batch": 1, "input": source_table})
    return {"name": kind.name, "layer": [defaults | layer | {"op": kind.name}]}
