"""From a config.json to its steps' layers, or to an error that names the key at fault."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpubench.errors import Refusal, missing_extra
from gpubench.importers.found import Found
from gpubench.importers.hugging_face.step import Step
from gpubench.suite import limits
from gpubench.text import read_text

Table = dict[str, Any]
_LONGEST_SEARCH_S = 20  # for the key at fault, after which the error goes without it
_NAMING = ("model_type", "architectures", "auto_map")  # without which it would be another model


def read_config(path: Path, steps: Sequence[Step]) -> list[Found]:
    """What is found in each step. The model is built once, and its layers are named after its modules.

    It raises ValueError or OSError for the file, which `errors.blaming` makes an InputError, and MachineError
    without the models extra.
    """
    table = table_in(path)
    with missing_extra("models", "importing a Hugging Face config"):
        from gpubench.importers.hugging_face.model import read_steps
    try:
        return read_steps(table, steps)
    except Refusal:
        raise
    except ValueError as error:
        key = _key_at_fault(table, str(error), lambda other: read_steps(other, steps))
        raise ValueError(f"{key}: {error}" if key else str(error)) from None


def json_in(path: Path) -> Any:
    try:
        return json.loads(read_text(path, limits.FILE_BYTES))
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error}") from None


def table_in(path: Path) -> Table:
    table = json_in(path)
    if not isinstance(table, dict) or not table.get("model_type"):
        raise ValueError(
            "it is JSON with no model_type, so not a Hugging Face config; for a result, use gpubench report"
        )
    return table


def _key_at_fault(table: Table, message: str, read: Callable[[Table], object]) -> str | None:
    """transformers' errors seldom say. It is the key without which the model can be read."""
    if "meta device" in message:  # which is no value's fault
        return None
    deadline = time.monotonic() + _LONGEST_SEARCH_S
    for key, other in sorted(_without_each(table), key=lambda pair: pair[0].rpartition(".")[2] not in message):
        if time.monotonic() > deadline:
            break
        with suppress(ValueError):
            read(other)
            return key
    return None


def _without_each(table: Table) -> Iterator[tuple[str, Table]]:
    for key, value in table.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from ((f"{key}.{inner}", table | {key: rest}) for inner, rest in _without_each(value))
        elif key not in _NAMING:
            yield key, {name: one for name, one in table.items() if name != key}
