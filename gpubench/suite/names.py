"""The spellings accepted for passes, dtypes and other fixed choices, in files and on the command line."""

from collections.abc import Iterable, Mapping

from gpubench.errors import suggest
from gpubench.ops import PASSES, PRECISIONS

_PASS_ALIASES = {"fwd": "forward", "fprop": "forward", "wgrad": "coefficient", "dgrad": "gradient"}
_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_DTYPE_ALIASES |= {"fp8": "float8_e4m3", "e4m3": "float8_e4m3", "float8_e4m3fn": "float8_e4m3", "e5m2": "float8_e5m2"}


def choose(what: str, word: object, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The choice that a word stands for, in any letter case; ValueError with a suggestion if none."""
    known = {choice.lower(): choice for choice in choices}
    name = str(word).strip().lower()
    name = (aliases or {}).get(name, name)
    if name not in known:
        raise ValueError(f"unknown {what} {word!r}; {suggest(word, known.values())}")
    return known[name]


def pass_name(word: object) -> str:
    return choose("pass", word, PASSES, _PASS_ALIASES)


def dtype_name(word: object) -> str:
    return choose("dtype", word, PRECISIONS, _DTYPE_ALIASES)
