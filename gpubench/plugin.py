"""Registers users' own kernels and ops. docs/plugins.md has examples."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from gpubench.backends import BACKENDS, Buffers, Kernel, Launch, Tile
from gpubench.backends.registry import PLUGIN_KERNELS
from gpubench.errors import InputError, suggest
from gpubench.files import digest
from gpubench.ops import DTYPES, OPS, PASSES, Arrays, Case, Image, Op, Sequences, Tensor, Vector
from gpubench.sources import with_imports

__all__ = [
    "Arrays",
    "Case",
    "Image",
    "Kernel",
    "Launch",
    "Op",
    "Sequences",
    "Tensor",
    "Vector",
    "kernel",
    "op",
    "register",
]

Binder = Callable[[Case, Tile, Buffers], Callable[[Any], object]]
SomeOp = TypeVar("SomeOp", bound=type[Op])


def _require(what: str, words: Iterable[str], known: Iterable[str]) -> None:
    for word in words:
        if word not in known:
            raise ValueError(f"unknown {what} '{word}'; {suggest(word, known)}")


def op(kind: SomeOp) -> SomeOp:
    """Class decorator: suites can then use the op by its `name`."""
    if inspect.isabstract(kind):
        raise ValueError(f"op {kind.__name__} must define {', '.join(sorted(kind.__abstractmethods__))}")
    if OPS.setdefault(kind.name, kind) is not kind:
        raise ValueError(f"there is already an op called '{kind.name}'")
    return kind


def register(kind: type[Kernel], op: str, *, backend: str, passes: Sequence[str] | None = None) -> None:
    """Adds a Kernel subclass, which runs beside the backend's own under its `name`."""
    _require("op", [op], OPS)
    _require("backend", [backend], BACKENDS)
    _require(f"pass of {op}", passes or (), OPS[op].passes)
    _require("dtype", kind.dtypes, DTYPES)
    if kind.name == "builtin":
        raise ValueError("a plugin's kernel needs a name of its own")
    for pass_ in passes or PASSES:
        if PLUGIN_KERNELS.setdefault((backend, op, pass_), {}).setdefault(kind.name, kind) is not kind:
            raise ValueError(f"there is already a {backend} kernel called '{kind.name}' for {op}")


def kernel(
    op: str,
    *,
    backend: str,
    passes: Sequence[str] = ("forward",),
    space: Mapping[str, Sequence[int]] | None = None,
    dtypes: Sequence[str] = ("float32",),
    name: str | None = None,
    unsupported: Callable[[Case], str | None] = lambda case: None,
    impossible: Callable[[Case, Tile], str | None] = lambda case, tile: None,
    workspace_bytes: Callable[[Case, Tile], int] = lambda case, tile: 0,
    sources: Sequence[str | Path] = (),
) -> Callable[[Binder], Binder]:
    """Decorates `bind(case, tile, buffers)`, which returns `launch(stream)`.

    The first value of each parameter in `space` is its default. `sources` are other files whose editing should
    cause new trials, relative to the plugin.
    """
    values = {key: list(dict.fromkeys(choices)) for key, choices in (space or {}).items()}
    for key, choices in values.items():
        if not choices or not all(isinstance(choice, int) for choice in choices):
            raise ValueError(f"space: {key} must be a list of whole numbers")

    def decorate(bind: Binder) -> Binder:
        home = Path(inspect.getfile(bind))
        files = (home, *(home.parent / source for source in sources))
        for file in files:
            file.stat()

        class Registered(Kernel):
            def unsupported(self) -> str | None:
                return super().unsupported() or unsupported(self.case)

            def space(self) -> dict[str, list[int]]:
                return values

            def impossible(self, tile: Tile) -> str | None:
                return impossible(self.case, tile)

            def workspace_bytes(self, tile: Tile) -> int:
                return workspace_bytes(self.case, tile)

            def sources(self) -> tuple[Path, ...]:
                return tuple(sorted(with_imports(files)))

            def bind(self, tile: Tile, buffers: Buffers) -> Launch:
                return (
                    _for_numba(bind, self.case, tile, buffers)
                    if backend == "numba"
                    else Launch(bind(self.case, tile, buffers))
                )

        Registered.name, Registered.dtypes = name or bind.__name__, tuple(dtypes)
        register(Registered, op, backend=backend, passes=[passes] if isinstance(passes, str) else passes)
        return bind

    return decorate


def _for_numba(bind: Binder, case: Case, tile: Tile, buffers: Buffers) -> Launch:
    """Converts the arrays and the stream once, rather than at each launch."""
    import cupy

    from gpubench.backends.numba.language import cuda

    launch = bind(case, tile, {name: cuda.as_cuda_array(array, sync=False) for name, array in buffers.items()})
    stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
    return Launch(lambda _: launch(stream))


def load_plugins(paths: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Imports installed plugins (the entry point group "gpubench.plugins") and the given files, each once."""
    for entry in entry_points(group="gpubench.plugins"):
        try:
            entry.load()
        except Exception as error:
            raise InputError(
                f"the installed plugin {entry.value} does not load: {type(error).__name__}: {error}"
            ) from None
    for path in map(Path, paths):
        # Named after the file's place, so that the worker knows an op's class by the same name.
        module_name = f"gpubench_plugin_{digest(str(path.resolve()))}"
        spec = importlib.util.spec_from_file_location(module_name, path.resolve())
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"--plugin: {path} is not a Python file")
        if module_name not in sys.modules:
            module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
            sys.path.append(str(path.resolve().parent))
            try:
                # Compiled afresh: cached bytecode misses an edit that keeps the file's size and second.
                exec(compile(path.read_bytes(), str(path.resolve()), "exec"), module.__dict__)
            except (Exception, SystemExit) as error:
                del sys.modules[module_name]
                lines = [
                    frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin
                ]
                place = f"{path}, line {lines[-1]}" if lines else str(path)
                raise InputError(f"--plugin: {place}: {type(error).__name__}: {error}") from None
