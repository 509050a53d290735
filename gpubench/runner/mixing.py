"""Finds, from the files that each side of `ab` read, the signs that the base did not run its own code."""

import filecmp
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import source_from_cache
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from gpubench.plugin.version import Version, common_folders
from gpubench.runner.revisions import Versions, is_ignored
from gpubench.units import listing

_COMPILED = (".so", ".dll", ".dylib", ".pyd", ".cubin", ".fatbin", ".ptx")
_DIGEST = re.compile("[0-9a-f]{8}")


def _read_by(version: Version) -> set[Path]:
    """Bytecode counts as its source."""

    def source(path: str) -> Path:
        with suppress(ValueError):
            return Path(source_from_cache(path))
        return Path(path)

    logged = version.log.read_bytes() if version.log and version.log.exists() else b""
    return {source(os.fsdecode(path)) for path in set(logged.split(b"\0")) if path}


def _differs(path: Path, base: Version) -> bool:
    """Whether a file or folder of the working tree is not what the base has there."""
    own = base.counterpart(path)
    if own is None or not path.exists() or ".git" in path.parts:
        return False
    if not own.exists():
        return base.is_whole
    if own.resolve() == path:  # by a link out of the copy, so the base's own content is not known
        return True
    if path.is_dir():
        inside = (path / file.relative_to(own) for file in own.rglob("*") if "__pycache__" not in file.parts)
        return any(_differs(file, base) for file in inside if file.is_file())
    return not filecmp.cmp(path, own, shallow=False)


def _is_shared_build(path: Path) -> bool:
    """Compiled code in a cache, under a name that does not change with its source."""
    is_cached = path.is_relative_to(Path(tempfile.gettempdir()).resolve()) or ".cache" in path.parts
    is_safe = any(map(path.is_relative_to, common_folders())) or _DIGEST.search("/".join(path.parts[-2:]))
    return path.suffix in _COMPILED and is_cached and not is_safe


def _installed_from(tree: Path, read: set[Path]) -> Iterator[str]:
    """The packages in use that were copied out of the working tree when they were installed."""
    for package in distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        is_copied = "dir_info" in origin and not origin["dir_info"].get("editable") and package.name != "gpubench"
        if is_copied and Path(url2pathname(urlparse(origin["url"]).path)).resolve().is_relative_to(tree):
            code = (file for file in package.files or () if file.suffix in (".py", *_COMPILED))
            if any(Path(file.locate()).resolve() in read for file in code):
                yield package.name


def _unbuilt(base: Version, by_base: set[Path], by_new: set[Path]) -> Iterator[Path]:
    """Ignored files that this tree used and the base had nothing like, so that it may have fallen back on others."""
    homes = [folder for folder in (base.copy, base.scratch) if folder]
    kinds = {path.suffix for path in by_base if any(map(path.is_relative_to, homes)) and not path.is_dir()}
    for path in by_new - by_base:
        own, is_metadata = base.counterpart(path), path.parent.suffix == ".egg-info"
        if own and not own.exists() and path.suffix not in kinds and not is_metadata and path.is_file():
            yield from filter(is_ignored, [path])


def doubts(sides: Versions) -> list[str]:
    """Why the base's times may not be of the base's code, each with its remedy."""
    base, by_base, by_new = sides.base, _read_by(sides.base), _read_by(sides.new)
    shared = [path for path in by_base & by_new if _is_shared_build(path) and not base.counterpart(path)]
    found = {
        "the base read this tree's {}; reach files by a relative path, or from __file__": [
            os.path.relpath(path) for path in by_base if _differs(path, base)
        ],
        "both versions loaded {}; name compiled code after its source, or keep it in $TMPDIR": list(map(str, shared)),
        "both versions ran the installed package {}; install it with pip install -e": list(
            _installed_from(base.tree, by_base) if base.tree and base.is_whole else ()
        ),
        "the base lacks {}, which git ignores; make it there with --build": [
            os.path.relpath(path) for path in (_unbuilt(base, by_base, by_new) if sides.is_unbuilt else ())
        ],
    }
    return [*sides.lacks, *(text.format(listing(sorted(names), 5)) for text, names in found.items() if names)]
