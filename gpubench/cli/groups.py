"""Groups of options that commands share. A command takes a group as one parameter."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from typing import TYPE_CHECKING, Any

from gpubench.cli import options as o
from gpubench.errors import InputError

if TYPE_CHECKING:
    from gpubench.report import Page


@dataclass(frozen=True)
class Group:
    """Each field is an option, and is named after the keyword of `gpubench.run` that it sets, if it sets one."""

    def keywords(self) -> dict[str, Any]:
        """The options that were given. A switch called no_x sets the keyword x."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}
        return {
            name.removeprefix("no_"): not value if name.startswith("no_") else value for name, value in given.items()
        }


@dataclass(frozen=True)
class SelectionFlags(Group):
    backends: o.Backends = None
    layers: o.Layers = None
    passes: o.Passes = None
    dtypes: o.DTypes = None
    batches: o.Batches = None
    plugins: o.Plugins = None
    kernels: o.Kernels = None


@dataclass(frozen=True)
class TileFlags(Group):
    tiles_from: o.TilesFrom = None
    no_tune: o.NoTune = False
    trials: o.Trials = None
    timeout: o.Timeout = None


@dataclass(frozen=True)
class TimingFlags(Group):
    vendor_only: o.VendorOnly = False
    budget: o.Budget = None
    samples: o.Samples = None
    retune: o.Retune = False
    no_flush: o.NoFlush = False
    energy: o.Energy = False
    seed: o.Seed = 0


@dataclass(frozen=True)
class LabelFlags(Group):
    machine: o.Machine = None
    tags: o.Tags = None

    def keywords(self) -> dict[str, Any]:
        tags: dict[str, str] = {}
        for text in self.tags or ():
            key, separator, value = text.partition("=")
            if not key or not separator or key in tags:
                raise InputError(f"--tag: expected KEY=VALUE with each key once, got '{text}'")
            tags[key] = value
        return super().keywords() | {"tags": tags}


@dataclass(frozen=True)
class ResultFlags(Group):
    out: o.ResultOut = None
    force: o.Force = False


@dataclass(frozen=True)
class ClusterFlags(Group):
    cluster: o.Cluster = None
    stall: o.Stall = None
    tls_ca_file: o.TlsCaFile = None
    tls_cert: o.TlsCert = None
    tls_key: o.TlsKey = None

    def __post_init__(self) -> None:
        if self.cluster is None and (given := self.keywords()):
            raise InputError(f"--{next(iter(given)).replace('_', '-')} is for --cluster")

    def asks_for_many(self, device: str) -> bool:
        return self.cluster is not None or device.strip().lower() == "all"


@dataclass(frozen=True)
class ReportFlags(Group):
    """Where a report goes. A place that cannot take it is refused before the command starts."""

    format_: o.Format = None
    out: o.ReportOut = None
    save: o.Save = None
    force: o.Force = False

    def __post_init__(self) -> None:
        if self.out or self.save:
            from gpubench.cli.output import require_places

            require_places(self.out, *self.save or (), force=self.force)

    def emit(self, page: "Page", full: bool = False) -> None:
        from gpubench.cli.output import emit

        emit(page, self.format_, self.out, full, self.force)
        for path in self.save or ():
            emit(page, None, path, force=self.force)


def keywords_of(*groups: Group) -> dict[str, Any]:
    return {name: value for group in groups for name, value in group.keywords().items()}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer, which knows no groups, each group's fields in the group's place."""
    groups: dict[str, type[Group]] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Group):
            groups[name] = parameter.annotation
            flat += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def gathered(**values: Any) -> None:
        built = {name: kind(*(values.pop(field.name) for field in fields(kind))) for name, kind in groups.items()}
        command(**values, **built)

    named = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    gathered.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in named}
    return gathered
