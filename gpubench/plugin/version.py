"""One side of `ab`: a version of some plugins, and how a worker is kept to that version's files."""

import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gpubench.cache import cache_dir
from gpubench.files import PACKAGE

# Where compiled code may be kept under a name that says nothing of its source.
_PRIVATE = ("TMPDIR", "XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR")
_PRIVATE_IF_SET = ("CUPY_CACHE_DIR",)
_WORD = re.compile(r"(?:-[IL])?([^\s'\"=:,;<>]+)")


@cache
def common_folders() -> list[Path]:
    """What both versions rightly share: Python, its packages, gpubench, and caches that go by a source's content."""
    caches = filter(None, map(os.environ.get, ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")))
    packages = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return [Path(folder).resolve() for folder in (sys.prefix, *packages, str(PACKAGE), str(cache_dir()), *caches)]


@dataclass(frozen=True)
class Version:
    files: tuple[Path | None, ...]  # in place of each plugin; None where this version lacks it
    scratch: Path  # for its temporary files and compiled code
    tree: Path | None = None  # the working tree, and
    copy: Path | None = None  # the folder that stands for it in this version
    is_whole: bool = True  # what the copy lacks is missing, rather than shared with the working tree
    log: Path | None = None  # where a worker lists the files that it reads

    def counterpart(self, path: Path) -> Path | None:
        """The copy's path for a resolved one of the working tree."""
        if not (self.tree and self.copy and path.is_relative_to(self.tree)):
            return None
        others = [one for one in (*common_folders(), self.copy, self.scratch) if self.tree in one.parents]
        return None if any(map(path.is_relative_to, others)) else self.copy / path.relative_to(self.tree)

    def moved(self, text: str) -> str:
        """An absolute path into the working tree leads to the copy. Any other text stays."""
        own = self.is_whole and Path(text).is_absolute() and self.counterpart(Path(os.path.realpath(text)))
        return str(own or text)

    def moved_list(self, text: str) -> str:
        return os.pathsep.join(map(self.moved, text.split(os.pathsep)))

    def folder(self) -> Path:
        """Where its workers start."""
        folder = Path(self.moved(str(Path.cwd())))
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """For its workers. PYTHONPATH moves only in `enter`, since the copy may hold another gpubench."""
        entries = given["PYTHONPATH"].split(os.pathsep) if given.get("PYTHONPATH") else []
        search_path = os.pathsep.join(map(os.path.abspath, entries))
        private = [*_PRIVATE, *filter(given.get, _PRIVATE_IF_SET)]
        return (
            {name: value if name == "HOME" else self.moved_list(value) for name, value in given.items()}
            | dict.fromkeys(private, str(self.scratch))
            | {"PYTHONPATH": search_path, "GPUBENCH_CACHE_DIR": str(cache_dir())}
        )

    def enter(self) -> None:
        """In the worker: from now on, whatever would be imported from the working tree comes from the copy."""
        if self.copy and self.is_whole:
            sys.path[:] = map(self.moved, sys.path)
            os.environ["PYTHONPATH"] = self.moved_list(os.environ["PYTHONPATH"])
            sys.meta_path.insert(0, _CopyFinder(self))
        if self.log:
            _log_reads(self.log)


@dataclass(frozen=True)
class _CopyFinder:
    """An editable install can lead to the working tree by a finder of its own, rather than by the search path."""

    version: Version

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if not (spec and spec.origin) or (file := self.version.moved(spec.origin)) == spec.origin:
            return spec
        if not Path(file).is_file():
            raise ModuleNotFoundError(f"No module named '{name}' in the base's copy", name=name)
        return importlib.util.spec_from_file_location(name, file)


def _named_in(event: str, arguments: tuple[Any, ...]) -> list[Any]:
    """The paths that an audit event may read. Any word of another program's command may be one."""
    if event == "open":
        return [arguments[0]] if not arguments[2] & os.O_WRONLY and Path(os.fsdecode(arguments[0])).is_file() else []
    if event == "import":
        return [arguments[1]] if arguments[1] else []
    if event == "ctypes.dlopen":
        return [arguments[0]] if arguments[0] else []
    command, folder = (arguments[0], None) if event == "os.system" else arguments[1:3]
    texts = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
    words = [*texts, *_WORD.findall(" ".join(texts))]
    return [*filter(None, [folder]), *(Path(os.fsdecode(folder or ""), word) for word in words if word)]


def _log_reads(log: Path) -> None:
    """Unbuffered, so that the list outlives a crash."""
    stream = log.open("ab", buffering=0)
    events = {"open", "import", "ctypes.dlopen", "subprocess.Popen", "os.system"}

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events:
            with suppress(TypeError, ValueError, OSError):  # a descriptor is no path, and a hook must not raise
                for path in filter(os.path.exists, _named_in(event, arguments)):
                    stream.write(os.fsencode(os.path.realpath(path)) + b"\0")

    sys.addaudithook(note)
