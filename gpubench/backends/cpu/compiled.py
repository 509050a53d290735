"""Compiles CPU code into a cache on disk, which may be missing, damaged or full without costing a case."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numba

from gpubench.backends.cpu.simd import LANES
from gpubench.backends.kernel import Build
from gpubench.cache import cache_dir, cache_trouble
from gpubench.errors import RunWarning
from gpubench.sources import source_digest

# numba notices an edit to a function's own file only, so the folder is named after all of them.
_FOLDER = cache_dir() / "cpu" / f"{source_digest(Path(__file__).parent)}-{LANES}"
numba.config.CACHE_DIR = str(_FOLDER)


class Compiled:
    """A function that is compiled, or loaded from the cache, when its code is first needed."""

    def __init__(self, function: Callable[..., None], compile_with: Callable[..., Any]) -> None:
        """`compile_with(cache=...)` is a numba decorator that compiles at once."""
        self._function, self._compile_with = function, compile_with
        self._name = f"{Path(function.__code__.co_filename).stem}.{function.__qualname__}"

    @cached_property
    def code(self) -> Any:
        for _ in range(2):
            try:
                _FOLDER.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=_FOLDER).close()  # or numba would choose another folder
                return self._compile_with(cache=True)(self._function)
            except OSError as error:
                warnings.warn(cache_trouble(error), RunWarning, stacklevel=1)
                break
            except Exception:  # unpickling a damaged file can raise anything
                if not self._discard():
                    raise
                warnings.warn(
                    f"some code in the cache in {cache_dir()} was corrupt; it is compiled again.", RunWarning, 1
                )
        return self._compile_with(cache=False)(self._function)

    def __call__(self) -> int:
        """The address of a C function."""
        return int(self.code.address)

    def builds(self, function: Callable[..., object], *arguments: Any) -> list[Build]:
        """A call by which another process compiles it, unless the cache has it."""
        return [] if "code" in vars(self) or self._files() else [Build(self._name, function, arguments)]

    def _files(self) -> list[Path]:
        with suppress(OSError):
            return list(_FOLDER.glob(f"*/{self._name}-*"))
        return []

    def _discard(self) -> bool:
        """Deletes this function's files from the cache, and says whether there were any."""
        files = self._files()
        for file in files:
            with suppress(OSError):
                file.unlink()
        return bool(files)
