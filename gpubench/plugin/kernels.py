"""Registers a user's kernel: a function that binds to buffers, a function over torch tensors, or a Kernel subclass."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from gpubench.backends import BACKENDS, Buffers, Kernel, Launch, Tile
from gpubench.backends.kernel import PLAIN_WEIGHTS, Origin
from gpubench.backends.layouts import Layout
from gpubench.backends.registry import PLUGIN_KERNELS, KernelMaker, backends, baseline_backend
from gpubench.devices import DeviceInfo
from gpubench.errors import suggest
from gpubench.ops import OPS, PLAIN_DTYPES, PRECISIONS, Case
from gpubench.ops.quantised import FORMATS
from gpubench.sources import with_imports

Binder = Callable[[Case, Tile, Buffers], Callable[[Any], object]]
Function = TypeVar("Function", bound=Callable[..., Any])

_WEIGHTS = (PLAIN_WEIGHTS, *FORMATS)
_BIND_FORM = "def {}(case, tile, buffers), which returns def launch(stream)"


def require(what: str, words: Iterable[str], known: Iterable[str]) -> None:
    for word in words:
        if word not in known:
            raise ValueError(f"unknown {what} '{word}'; {suggest(word, known)}")


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _add(maker: KernelMaker, name: str, op: str, backend: str, passes: Sequence[str] | None) -> None:
    if not isinstance(op, str):
        raise TypeError('the decorator takes the name of an op first, as in ("matmul", ...)')
    require("op", [op], OPS)
    require("backend", [backend], BACKENDS)
    require(f"pass of {op}", _names(passes or ()), OPS[op].all_passes())
    if OPS[op].spans_devices:
        raise ValueError(f"{op} runs in several processes, and a plugin's kernel in only one")
    if name == "builtin":
        raise ValueError("a plugin's kernel needs a name of its own")
    for pass_ in _names(passes or OPS[op].passes):
        if PLUGIN_KERNELS.setdefault((backend, op, pass_), {}).setdefault(name, maker) is not maker:
            raise ValueError(f"there is already a {backend} kernel called '{name}' for {op}")


def register(kind: type[Kernel], op: str, *, backend: str, passes: Sequence[str] | None = None) -> None:
    """Adds a Kernel subclass, which runs beside the backend's own under its `name`."""
    require("dtype", kind.dtypes, PRECISIONS)
    require("format of weights", kind.weight_formats, _WEIGHTS)
    if op in OPS:
        require(f"field of {op}", kind.extras, OPS[op].model_fields)
    _add(kind, kind.name, op, backend, passes)


def _space(space: Mapping[str, Sequence[int]] | None) -> dict[str, list[int]]:
    for key, choices in (space or {}).items():
        if not isinstance(choices, Iterable) or not choices or not all(isinstance(one, int) for one in choices):
            raise ValueError(f'space: {key} must be a list of whole numbers, as in {{"{key}": [64, 128]}}')
    return {key: list(dict.fromkeys(choices)) for key, choices in (space or {}).items()}


def _files(home: Path, sources: Sequence[str | Path]) -> tuple[Path, ...]:
    files = (home, *(home.parent / source for source in ([sources] if isinstance(sources, str | Path) else sources)))
    for file in files:
        file.stat()
    return files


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
    inexact: bool = False,
    rounds_sums: bool = False,
    constant: Sequence[str] = (),
    layout: Sequence[str] = (),
    weight_formats: Sequence[str] = (),
    extras: Sequence[str] = (),
) -> Callable[[Binder], Binder]:
    """Decorates `bind(case, tile, buffers)`, which returns `launch(stream)`.

    The first value of each parameter in `space` is its default. `sources` are other files whose editing should
    cause new trials, relative to the plugin. `layout` names the buffers' axes, slowest first. `extras` are the op's
    optional fields that it implements, such as attention's `page`.
    """
    values, order = _space(space), Layout(tuple(dict.fromkeys(_names(layout))))

    def decorate(bind: Binder) -> Binder:
        files, own_name = _files(Path(inspect.getfile(bind)), sources), name or bind.__name__

        class Registered(Kernel):
            buffer_layout = order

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
                def bound(adapted: Buffers) -> Callable[[Any], object]:
                    return _launch_of(bind, own_name, bind(self.case, tile, _Named(adapted)))

                return Launch(backends()[backend].adapt(bound, buffers))

        Registered.name, Registered.dtypes, Registered.weight_formats = own_name, _names(dtypes), _names(weight_formats)
        Registered.inexact, Registered.rounds_sums, Registered.constant = inexact, rounds_sums, _names(constant)
        Registered.extras = _names(extras)
        register(Registered, op, backend=backend, passes=passes)
        if not _takes(bind, 3):
            raise TypeError(f"write {_BIND_FORM.format(own_name)}. A function of tensors takes @plugin.torch_kernel")
        return bind

    return decorate


class _Named(dict[str, Any]):
    """Buffers that say which of them there are when another is asked for."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"this pass has no buffer {name}, only {', '.join(self)}")


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True


def _launch_of(bind: Binder, name: str, returned: Any) -> Callable[[Any], object]:
    if not _takes(returned, 1):
        line = getattr(getattr(bind, "__code__", None), "co_firstlineno", "?")
        raise TypeError(f"{Path(inspect.getfile(bind)).name}, line {line}: write {_BIND_FORM.format(name)}")
    launch: Callable[[Any], object] = returned
    return launch


def torch_kernel(
    op: str,
    *,
    passes: Sequence[str] | None = None,
    space: Mapping[str, Sequence[int]] | None = None,
    dtypes: Sequence[str] = PLAIN_DTYPES,
    name: str | None = None,
    unsupported: Callable[[Case], str | None] = lambda case: None,
    sources: Sequence[str | Path] = (),
    inexact: bool = False,
    weight_formats: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Decorates a function from the forward pass's input tensors to its outputs. Autograd gives the other passes."""
    if not isinstance(op, str):
        raise TypeError('name the op that the function computes, as in @plugin.torch_kernel("matmul")')
    require("dtype", _names(dtypes), PRECISIONS)
    require("format of weights", _names(weight_formats), _WEIGHTS)
    # The function itself may be PyTorch's, or a compiled wrapper, so the file that counts is the one that names it.
    files, values = _files(Path(inspect.stack(0)[1].filename), sources), _space(space)

    def decorate(function: Function) -> Function:
        own_name = name or getattr(function, "__name__", type(function).__name__)
        members = {"dtypes": _names(dtypes), "inexact": inexact, "weight_formats": _names(weight_formats)}
        maker = function_maker(function, files, values, unsupported, name=own_name, **members)
        _add(maker, own_name, op, baseline_backend(), passes)
        return function

    return decorate


def function_maker(
    function: Callable[..., Any],
    files: tuple[Path, ...] = (),
    values: dict[str, list[int]] | None = None,
    refusal: Callable[[Case], str | None] = lambda case: None,
    **members: Any,
) -> KernelMaker:
    """The kernel's class is made on first use, so that only the worker needs PyTorch. `members` are its attributes."""

    @cache
    def kind() -> type[Kernel]:
        from gpubench.backends.torch.function import FunctionKernel

        class Registered(FunctionKernel):
            origin = Origin.PLUGIN

            def unsupported(self) -> str | None:
                return super().unsupported() or refusal(self.case)

            def space(self) -> dict[str, list[int]]:
                return values or {}

            def sources(self) -> tuple[Path, ...]:
                return tuple(sorted(with_imports(files)))

        return type("Registered", (Registered,), members | {"function": staticmethod(function)})

    def make(case: Case, device: DeviceInfo) -> Kernel:
        return kind()(case, device)

    return make
