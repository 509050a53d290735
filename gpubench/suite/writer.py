"""Writes layers as a short suite file: equal ones merged, and nothing that a default or the layer before implies."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from gpubench.errors import InputError
from gpubench.files import digest, write_atomically
from gpubench.ops import Input, Op, Pool
from gpubench.suite.schema import Omission
from gpubench.text import printable

_SEAL = "# Until this file is edited, another import may replace it: "


@dataclass(frozen=True)
class Draft:
    name: str
    op: Op
    repeat: int = 1
    passes: tuple[str, ...] | None = None
    dtype: str = "float32"
    tied: bool = False


def clean(text: str) -> str:
    """A name from someone's file, made short and fit to be shown."""
    return re.sub(" +", " ", printable(text[:200])).strip()


def merged(drafts: Iterable[Draft]) -> list[Draft]:
    """Each distinct layer at its first place, under a name of its own."""
    distinct: dict[object, Draft] = {}
    names: Counter[str] = Counter()
    for draft in drafts:
        kind = replace(draft, name="", repeat=1)
        if held := distinct.get(kind):
            distinct[kind] = replace(held, repeat=held.repeat + draft.repeat)
            continue
        name = wanted = clean(draft.name) or f"{draft.op.name}{len(distinct) + 1}"
        while name in names:
            names[wanted] += 1
            name = f"{wanted}-{names[wanted]}"
        names[name] = 1
        distinct[kind] = replace(draft, name=name)
    return list(distinct.values())


def _section(header: str, table: dict[str, Any]) -> str:
    """A table of a list, with the tables inside it on one line each."""
    keys = tomlkit.table()
    for key, value in table.items():
        keys[key] = tomlkit.inline_table() if isinstance(value, dict) else value
        if isinstance(value, dict):
            keys[key].update(value)
    return f"[[{header}]]\n{keys.as_string()}"


def _shortest(value: Any) -> Any:
    """[3, 3] is 3. A padding stays nested if either axis is uneven, since [1, 2] would be read as two axes."""
    if not isinstance(value, list):
        return value
    axes = [axis[0] if isinstance(axis, list) and axis[0] == axis[1] else axis for axis in value]
    if any(isinstance(axis, list) for axis in axes):
        return value
    return axes[0] if axes[0] == axes[1] else axes


def _fields(op: Op) -> dict[str, Any]:
    fields = op.model_dump(mode="json", exclude_defaults=True, exclude={"input", "batch"})
    if isinstance(op, Pool):  # whose stride defaults to its kernel
        fields.pop("stride", None)
        if op.stride != op.kernel:
            fields["stride"] = list(op.stride)
    return {name: _shortest(fields[name]) for name in sorted(fields, key=lambda name: name in ("bias", "relu"))}


def _layer_table(draft: Draft, received: Input | None, batch: int | None, dtype: str) -> dict[str, Any]:
    """Without what follows from the layer before, or from the suite's batch and dtype."""
    op, table = draft.op, dict[str, Any](name=draft.name, op=draft.op.name)
    if not op.stands_alone and vars(op)["input"] != received:
        table["input"] = op.describe()["input"]
    if not op.stands_alone and op.batch != batch:
        table["batch"] = op.batch
    own = {"repeat": draft.repeat, "dtype": draft.dtype, "passes": draft.passes or None, "tied": draft.tied}
    usual = {"repeat": 1, "dtype": dtype, "passes": None, "tied": False}
    return table | _fields(op) | {key: value for key, value in own.items() if value != usual[key]}


def suite_text(
    top: dict[str, Any], drafts: Sequence[Draft], comments: Iterable[str], omissions: Sequence[Omission]
) -> str:
    """The commonest batch and dtype join the keys at the top."""
    batches = [draft.op.batch for draft in drafts if not draft.op.stands_alone]
    batch, dtype = statistics.mode(batches) if batches else None, statistics.mode(draft.dtype for draft in drafts)
    shared = {"batch": batch, "dtype": None if dtype == "float32" else dtype}
    top = top | {key: value for key, value in shared.items() if value}
    sections = ["".join(f"# {comment}\n" for comment in comments) + tomlkit.dumps(top)]
    received = None
    for draft in drafts:
        sections.append(_section("layer", _layer_table(draft, received, batch, dtype)))
        received = draft.op.output or received
    sections += [_section("left_out", one.model_dump(exclude_defaults=True)) for one in omissions]
    return "\n".join(sections)


def sealed(text: str) -> str:
    return f"{text}\n{_SEAL}{digest(text)[:8]}\n"


def save_suite(text: str, path: Path, force: bool) -> None:
    """Unless forced, it replaces nothing but one import with another."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; give a file name such as {path / 'suite.toml'}")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a device or a pipe; give a file name")
        old = path.read_text("utf-8", "replace") if path.exists() and not force else ""
        is_unedited_import = old == sealed(old.partition(f"\n{_SEAL}")[0])
        if old and not (is_unedited_import and _SEAL in text):
            raise InputError(f"{path} exists, and was left as it is; choose another name, or pass --force")
        write_atomically(path, text.encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
