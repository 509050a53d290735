"""Imports plugins, and says where in one an error arose."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import PydanticUserError

from gpubench.errors import InputError
from gpubench.files import digest
from gpubench.plugin.version import Version

# Each plugin's file, with the name that the user gave it.
_FILES: dict[str, str] = {}
_FIELD_FORM = "An op's field needs a type, as in `eps: float = 1e-5`; name, passes and updates need none"


def load_plugins(paths: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Imports installed plugins (the entry point group "gpubench.plugins") and the given files, each once."""
    _load_installed()
    for path in map(Path, paths):
        _load_file(path, path)


def load_version(paths: Iterable[str], version: Version) -> None:
    """Like `load_plugins`, with the version's files in place of the given ones."""
    version.enter()
    _load_installed()
    for path, file in zip(paths, version.files, strict=True):
        if file:
            _load_file(file, Path(path))


def _load_installed() -> None:
    for entry in entry_points(group="gpubench.plugins"):
        try:
            entry.load()
        except Exception as error:
            raise InputError(f"the installed plugin {entry.value} does not load: {explained(error)}") from None
        if file := getattr(sys.modules[entry.module], "__file__", None):
            _FILES[file] = file


def _load_file(path: Path, known_as: Path) -> None:
    # Named after the file's place, so that the worker knows an op's class by the same name.
    module_name = f"gpubench_plugin_{digest(str(known_as.resolve()))}"
    spec = importlib.util.spec_from_file_location(module_name, path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"--plugin: {path} is not a Python file")
    if module_name not in sys.modules:
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.resolve().parent))
        _FILES[str(path.resolve())] = path.name if path.is_absolute() else str(path)
        try:
            # Compiled afresh: cached bytecode misses an edit that keeps the file's size and second.
            exec(compile(path.read_bytes(), str(path.resolve()), "exec"), module.__dict__)
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            place = "" if place_in_plugin(error) else f"{path}: "
            raise InputError(f"--plugin: {place}{explained(error)}") from None


def place_in_plugin(error: BaseException) -> str | None:
    """The last line of a plugin that the error passed through, if any."""
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    lines += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    return next((f"{_FILES[file]}, line {line}" for file, line in reversed(lines) if file in _FILES), None)


def explained(error: BaseException) -> str:
    """An error in one line, after its place if that is in a plugin."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, PydanticUserError):
        text = f"{error.message.split('. ')[0].rstrip('.')}. {_FIELD_FORM}"
    return f"{place}: {text}" if (place := place_in_plugin(error)) else text
