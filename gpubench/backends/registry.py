"""Finds the backends and their kernels, and holds those that plugins add."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from gpubench.backends.backend import Backend
from gpubench.backends.kernel import Kernel
from gpubench.devices import DeviceInfo
from gpubench.devices.driver import query_driver
from gpubench.errors import MachineError, install_hint
from gpubench.ops import OPS, Case, is_built_in

KernelMaker = Callable[[Case, DeviceInfo], Kernel]

# By backend, op and pass, and then by name.
PLUGIN_KERNELS: dict[tuple[str, str, str], dict[str, KernelMaker]] = {}


@cache
def backends() -> dict[str, Backend]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]
    packages = {name: vars(import_module(f"gpubench.backends.{name}")) for name in names}
    return {name: package["BACKEND"] for name, package in packages.items() if "BACKEND" in package}


def default_backends(kind: str) -> list[str]:
    return [name for name, backend in backends().items() if backend.is_default and kind in backend.devices]


def baseline_backend() -> str:
    """Stored ratios are to this backend's times, so no other may take its place."""
    first, *others = (name for name, backend in backends().items() if backend.is_baseline)
    if others:
        raise MachineError(f"the backends {first} and {others[0]} both set is_baseline, but a ratio has one baseline")
    return first


def ceilings_packages(kind: str) -> list[str]:
    """The installed backends that have probes, those that are defaults first."""
    having = [
        (not one.is_default, name) for name, one in backends().items() if one.has_ceilings and kind in one.devices
    ]
    return [f"gpubench.backends.{name}" for _, name in sorted(having) if backends()[name].is_installed]


def kernels_in(package: str) -> dict[str, Any]:
    """The KERNELS of all of a package's modules together. One whose name starts with _ is left until it is needed."""
    names = (one.name for one in pkgutil.iter_modules(import_module(package).__path__))
    modules = (import_module(f"{package}.{name}") for name in names if not name.startswith("_"))
    return {op: maker for module in modules for op, maker in vars(module).get("KERNELS", {}).items()}


@cache
def load_backend(name: str) -> Mapping[str, KernelMaker]:
    try:
        return kernels_in(f"gpubench.backends.{name}")
    except ImportError as error:
        extra = backends()[name].extra or query_driver().extra
        raise MachineError(f"the {name} backend does not load ({error}): {install_hint(extra)}") from None


def kernel_names(backend: str, op: str, pass_: str) -> list[str]:
    own = ["builtin"] if op in load_backend(backend) and is_built_in(OPS[op]) else []
    return [*own, *PLUGIN_KERNELS.get((backend, op, pass_), {})]


def kernel_for(backend: str, case: Case, device: DeviceInfo, name: str = "builtin") -> Kernel:
    added = PLUGIN_KERNELS.get((backend, case.op.name, case.pass_), {})
    return (added[name] if name in added else load_backend(backend)[case.op.name])(case, device)
