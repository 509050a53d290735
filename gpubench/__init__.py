"""Tune, check and time neural-network layers. The public names load on first use, so the command starts fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpubench.version import __version__

if TYPE_CHECKING:
    from gpubench.analysis import compare
    from gpubench.results.frames import load_results
    from gpubench.runner import run
    from gpubench.suite import load_suite

__all__ = ["__version__", "compare", "load_results", "load_suite", "run"]

_HOMES = {"compare": "analysis", "load_results": "results.frames", "load_suite": "suite", "run": "runner"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gpubench.{_HOMES[name]}"), name)
    if name in ("analysis", "plugin", "tuning"):
        return import_module(f"gpubench.{name}")
    raise AttributeError(f"module 'gpubench' has no attribute {name!r}")
