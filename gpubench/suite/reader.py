"""From a path or a bundled name to a validated suite."""

import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from gpubench.errors import blaming, suggest
from gpubench.files import PACKAGE
from gpubench.ops import OPS
from gpubench.suite import limits
from gpubench.suite.inline import inline_table, is_inline
from gpubench.suite.layers import read_layers
from gpubench.suite.model import Suite
from gpubench.suite.schema import SuiteKeys, validate
from gpubench.text import read_text


def bundled_suites() -> dict[str, Path]:
    """A wheel carries the suites inside the package; a checkout has them beside it."""
    packaged = Path(__file__).parent / "bundled"
    folder = packaged if packaged.is_dir() else PACKAGE.parent / "suites"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def load_suite(source: str | os.PathLike[str]) -> Suite:
    """Reads a suite file, a bundled suite's name or one layer inline. Raises InputError if anything in it is wrong."""
    text = os.fspath(source)
    if is_inline(text) and not os.path.exists(text):  # noqa: PTH110 (Path raises on a name that is too long)
        with blaming(f'"{text}"'):
            return _suite_of(inline_table(text), Path(text))
    path = _locate(text)
    with blaming(str(path)):
        return parse_suite(read_text(path, limits.FILE_BYTES), path)


def parse_suite(text: str, path: Path) -> Suite:
    # Counted first, since parsing too many would itself take seconds.
    limits.require_within(len(re.findall(r"^[ \t]*\[\[", text, re.MULTILINE)), limits.LAYERS, "layers")
    # The parser's time grows with the square of a dotted key's length.
    if re.search(r"^[^=#\n.]*(\.[^=#\n.,]*){100}", text, re.MULTILINE):
        raise ValueError("keys are nested too deeply")
    try:
        table = tomllib.loads(text, parse_float=_float)
    except tomllib.TOMLDecodeError as error:
        hint = "; it has no-break spaces, which TOML does not take for spaces" if "\xa0" in text else ""
        raise ValueError(f"not valid TOML: {error}{hint}") from None
    return _suite_of(table, path)


def _float(text: str) -> float | str:
    """32.000 is 32000 in much of the world, so it stays text, which only a field for fractions takes."""
    return text if re.fullmatch(r"[1-9]\d{0,2}\.000", text) else float(text)


def _suite_of(table: dict[str, Any], path: Path) -> Suite:
    if "layers" in table:
        if "layer" in table:
            raise ValueError("it has both [[layer]] and [[layers]], which leaves their order unclear; use one")
        table["layer"] = table.pop("layers")
    if isinstance(table.get("layer"), dict):
        raise ValueError("layer: write [[layer]], with double brackets, above each layer")
    keys = validate(SuiteKeys, table)
    if not keys.layer:
        raise ValueError("the suite has no layers; start each with [[layer]]")
    limits.require_within(len(keys.layer), limits.LAYERS, "layers")
    limits.require_within(
        sum(_fewest_cases(table, keys) for table in keys.layer), limits.CASES, "or more cases after sweeps"
    )
    layers, cases = [], 0
    for layer in read_layers(keys):
        layers.append(layer)
        cases += (1 + len(layer.variants)) * len(layer.batches) * len(layer.dtypes) * len(layer.passes)
        limits.require_within(cases, limits.CASES, "or more cases after sweeps")
    return Suite(
        name=keys.name or path.stem,
        source=str(path),
        layers=tuple(layers),
        trials=keys.trials,
        description=keys.description,
        is_model=keys.model,
        omissions=tuple(keys.left_out),
        counted_parameters=keys.parameters,
        fallback_dtype=keys.fallback_dtype,
    )


def _fewest_cases(table: dict[str, Any], suite: SuiteKeys) -> int:
    """What shows without reading the layer, which takes longer."""
    kind = OPS.get(str(table.get("op")).lower())
    if kind is None or kind.stands_alone:
        return 1
    sweeps = (
        table.get(key, usual)
        for key, usual in (("batch", suite.batch), ("dtype", suite.dtype), ("passes", [*kind.passes]))
    )
    return math.prod(len(values) for values in sweeps if isinstance(values, list))


def _locate(source: str) -> Path:
    path, bundled = Path(source), bundled_suites()
    with blaming(source):
        if source in bundled and not path.is_file():
            return bundled[source]
        if path.exists():
            return path
        if source in OPS:
            raise ValueError('an inline layer needs its sizes, all in quotes, as in "matmul m=8 n=512 k=512"')
        nearby = [str(other) for other in sorted(path.parent.glob("*.toml"))]
        raise ValueError(f"no such file or bundled suite; {suggest(source, [*bundled, *nearby])}")
