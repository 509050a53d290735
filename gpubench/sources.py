"""Which source files a kernel is made of, and a digest that changes when any of them does."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from gpubench.files import digest

_ENDINGS = (".py", ".cu", ".cuh", ".h")


@cache
def source_digest(*places: Path) -> str:
    """Changes whenever a source file in these files or folders does, headers included."""
    in_folders = [path for place in places if place.is_dir() for path in sorted(place.iterdir())]
    sources = [*filter(Path.is_file, places), *(path for path in in_folders if path.suffix in _ENDINGS)]
    return digest([(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in sources])


def with_imports(files: Iterable[Path]) -> set[Path]:
    """The files, and the user's modules that they import, at any depth and even from inside a function."""
    found, unread = set(), list(files)
    while unread:
        if (file := unread.pop()) not in found:
            found.add(file)
            unread += _imported(file)
    return found


@cache
def _imported(file: Path) -> list[Path]:
    try:
        tree = ast.parse(file.read_bytes()) if file.suffix == ".py" else ast.Module([], [])
    except (OSError, SyntaxError, ValueError):
        return []
    modules: list[Path] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [path for alias in node.names for path in _files_of(alias.name, _user_folders())]
        elif isinstance(node, ast.ImportFrom):
            folders = list(file.parents[node.level - 1 : node.level]) if node.level else _user_folders()
            names = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
            modules += [path for name in names for path in _files_of(name, folders)]
    return modules


def _user_folders() -> list[Path]:
    """Where modules are looked for, apart from the standard library and installed packages."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [Path(entry).absolute() for entry in sys.path if not any(map(Path(entry).is_relative_to, installed))]


def _files_of(module: str, folders: list[Path]) -> Iterator[Path]:
    """A dotted name's module, and the packages above it. gpubench's own are no part of a user's kernel."""
    for folder in folders if module.partition(".")[0] != "gpubench" else ():
        for part in module.split("."):
            folder = folder / part
            yield from filter(Path.is_file, [folder.with_name(f"{part}.py"), folder / "__init__.py"])
