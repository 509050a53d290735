"""A language model's sizes, from its config or from a bundled file: all that `deploy` needs of it."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpubench.errors import InputError, Refusal, blaming, suggest
from gpubench.importers.hugging_face import Step, read_config
from gpubench.importers.hugging_face.quantisation import Scheme, published_scheme
from gpubench.importers.hugging_face.reader import table_in
from gpubench.importers.saving import name_of
from gpubench.importers.source import file_of
from gpubench.llm.engine import parts_of
from gpubench.llm.parts import Part, Published
from gpubench.ops import OPS, Attention, CacheWrite, Op
from gpubench.suite.schema import Omission


class Shapes(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    dtype: str  # the config's
    parameters: int
    notes: list[str]
    published: Published
    prompt: int
    generate: int
    prefill: list[Part]
    decode: list[Part]


def _keys_half_way(prompt: int, generate: int) -> int:
    """Those that a new token sees, its own included."""
    return prompt + (generate + 1) // 2


def bundled_models() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in (Path(__file__).parent / "models").glob("*.json")))


def load_shapes(source: str, prompt: int, generate: int) -> Shapes:
    """From a bundled model's name, a config.json or its folder. Only a config needs the models extra."""
    if prompt + generate >= 2**31:
        raise InputError(f"--prompt and --generate: together they must be under 2^31, got {prompt + generate}")
    bundled = bundled_models()
    if os.path.isfile(path := file_of(Path(source))):  # noqa: PTH113 (Path raises on a name that is too long)
        return traced_shapes(path, prompt, generate)
    if source.lower() in bundled:
        stored = msgspec.json.decode(bundled[source.lower()].read_bytes(), type=Shapes, dec_hook=_decoded)
        return _at_lengths(stored, prompt, generate)
    if os.path.isdir(source):  # noqa: PTH112
        raise InputError(f"{source}: the folder has no config.json")
    raise InputError(f"{source}: there is no such file or bundled model; {suggest(Path(source).name, bundled)}")


def traced_shapes(path: Path, prompt: int, generate: int) -> Shapes:
    """The model is built once, and each of its two steps is traced once, for one sequence."""
    steps = Step("prefill", 1, prompt, True, True), Step("decode", 1, _keys_half_way(prompt, generate), True)
    with blaming(str(path)):
        scheme, published = _published(path)
        prefill, decode = read_config(path, steps)
        return Shapes(
            name=name_of(path),
            dtype=prefill.layers[0].dtype,
            parameters=prefill.parameters or 0,
            notes=list(dict.fromkeys([*prefill.notes, *decode.notes])),
            published=published,
            prompt=prompt,
            generate=generate,
            prefill=parts_of(prefill, prompt, scheme),
            decode=parts_of(decode, 1, scheme),
        )


def _published(path: Path) -> tuple[Scheme | None, Published]:
    """A format that is not supported is refused only when it is to be used."""
    table = table_in(path)
    try:
        scheme = published_scheme(table, path.parent)
    except Refusal as refusal:
        return None, Published(refusal=f"{path}: {refusal}")
    return scheme, Published(scheme.weights, scheme.group, scheme.notes) if scheme else Published()


def _at_lengths(stored: Shapes, prompt: int, generate: int) -> Shapes:
    """A bundled model's work on a token depends on its place only through attention, and its windows all show."""

    def resized(part: Part) -> Part:
        if part.is_last:
            return part
        if part.omission:
            return replace(part, omission=part.omission.scaled(prompt / stored.prompt))
        assert part.op and part.op.sequences
        return replace(part, op=part.op.with_steps(part.op.sequences.steps // stored.prompt * prompt))

    keys = {"keys": _keys_half_way(prompt, generate)}
    decode = [
        replace(part, op=part.op.model_copy(update=keys)) if isinstance(part.op, Attention | CacheWrite) else part
        for part in stored.decode
    ]
    return replace(stored, prompt=prompt, generate=generate, prefill=[*map(resized, stored.prefill)], decode=decode)


def encoded(value: Op | Omission) -> dict[str, Any]:
    """As a bundled file has it."""
    fields = value.model_dump(mode="json", exclude_defaults=True)
    return {"op": value.name} | fields if isinstance(value, Op) else fields


def _decoded(kind: type, fields: dict[str, Any]) -> Op | Omission:
    return (OPS[fields.pop("op")] if kind is Op else Omission).model_validate(fields)
