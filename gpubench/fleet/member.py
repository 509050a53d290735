"""One device of a fleet, and its run."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpubench.devices import DeviceInfo, parse_device
from gpubench.errors import GpubenchError, InputError, MachineError
from gpubench.plugin import load_plugins
from gpubench.results import CaseResult, Run, read_run, write_run
from gpubench.results.destination import Content, beside, holds_times, require_room, supersedes_times
from gpubench.results.format import gravest
from gpubench.results.store import default_path, slug
from gpubench.runner import Progress, run
from gpubench.runner.doctor import find_devices
from gpubench.runner.options import Options, Place
from gpubench.suite import Suite, expand, load_suite

SuiteMaker = Callable[[DeviceInfo], Suite]  # for a suite that depends on the device, as a language model's does
Source = Suite | Place | SuiteMaker


class State(NamedTuple):
    done: int = 0
    cases: int = 0
    doing: str = "starting"
    warning: str | None = None


@dataclass(eq=False)
class Member:
    host: str
    device: DeviceInfo | None  # None for a machine that never said
    suite: Suite | None = None
    state: State = field(default_factory=State)
    run: Run | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.host} {self.device.label}" if self.device else self.host


def runs_of(members: Iterable[Member]) -> dict[str, Run]:
    """The runs that have any case, by their members' names."""
    return {member.name: member.run for member in members if member.run and member.run.cases}


def failures_of(members: Iterable[Member]) -> list[str]:
    return [f"{member.name} failed: {member.error}" for member in members if member.error]


class Watcher:
    """Told, from any thread, when a member has moved on and when it has ended. The command line overrides it."""

    def moved(self, member: Member) -> None:
        pass

    def ended(self, member: Member) -> None:
        pass


class Relay(Progress):
    """Sends a run's progress on as states. `send` stops the run by raising."""

    def __init__(self, send: Callable[[State], None]) -> None:
        self._send, self.state = send, State()
        self.run: Run | None = None

    def _change(self, **changes: Any) -> None:
        self.state = self.state._replace(**changes)
        self._send(self.state)

    def started(self, device: DeviceInfo, cases: int) -> None:
        self._change(cases=cases)

    def working(self, what: str, seconds_left: float | None) -> None:
        self._change(doing=what)

    def finished(self, case: CaseResult) -> None:
        self._change(done=self.state.done + 1)

    def warn(self, message: str) -> None:
        self._send(self.state._replace(warning=message))

    def closed(self, run: Run) -> None:
        self.run = run


def prepared(source: Source, options: dict[str, Any]) -> SuiteMaker:
    """Finds what is wrong with the request once, here, rather than on every machine."""
    on_one: dict[str, Any] = options | {"device": _one(options.get("device", "all"))}
    checked = Options(**on_one)
    load_plugins(checked.plugins)
    make = source if callable(source) else _same_everywhere(source, checked)
    if checked.tiles_from:
        read_run(checked.tiles_from)
    folder = Path(checked.out or "results")
    if folder.is_file() and folder.suffix != ".json":
        raise InputError(f"--out: {folder} is a file, but each device has a result of its own; give a folder")
    require_room((folder.parent if folder.suffix == ".json" else folder) / f"{uuid.uuid4().hex}.json", Content.RESULT)
    return make


def _same_everywhere(source: Suite | Place, options: Options) -> SuiteMaker:
    suite = source if isinstance(source, Suite) else load_suite(source)
    expand(suite, options.selection)
    return lambda device: suite


def _one(device: str) -> str:
    return "auto" if device.strip().lower() == "all" else device


def chosen_devices(options: dict[str, Any]) -> list[DeviceInfo]:
    """This machine's: all of its GPUs unless one is named, and its CPU if that is named or there is no GPU."""
    wanted = Options(device=_one(options.get("device", "all")), backends=options.get("backends", ())).wanted_device
    kind, index = parse_device(wanted)
    *gpus, cpu = find_devices(gpus=kind != "cpu")
    gpus = gpus[index : index + 1] if ":" in wanted else gpus
    if kind == "cuda" and not gpus:
        raise MachineError(f"it has no GPU for --device {wanted}")
    return gpus or [cpu]


def result_path(member: Member, out: Place | None) -> Path | None:
    """`out` is a folder, or a file's name to which the member's is added."""
    if out is None:
        return None
    place, name = Path(out), slug(member.name)
    if place.suffix == ".json":
        return place.with_stem(f"{place.stem}-{name}")
    return place / f"{name}-{uuid.uuid4().hex[:8]}.json"


def assign(members: Iterable[Member], make: SuiteMaker, out: Place | None, force: bool) -> None:
    """Gives each device its suite. It fails before any starts if one's result could not be saved."""
    for member in members:
        if member.device:
            member.suite = make(member.device)
            if path := result_path(member, out):
                require_room(path, Content.RESULT, force)


def run_one(suite: Suite, device: DeviceInfo, options: dict[str, Any], relay: Relay) -> tuple[Run | None, str | None]:
    """Whatever was measured, and why the run stopped early if it did."""
    try:
        return run(suite, progress=relay, **options | {"device": device.label}), None
    except GpubenchError as error:
        return relay.run, str(error)
    except Exception as error:  # one device's trouble must not cost the others their results
        return relay.run, f"{type(error).__name__}: {error}"


def save(member: Member, out: Place | None, force: bool) -> None:
    assert member.run is not None
    path = result_path(member, out) or default_path(member.run)
    try:
        require_room(path, Content.RESULT, force)
        if not (force or supersedes_times(member.run)) and holds_times(path):
            path = beside(path, member.run)
        write_run(member.run, path)
        member.run.path = str(path)
    except (OSError, InputError) as error:
        member.error = f"its result could not be saved: {error}"


def exit_code(members: Iterable[Member]) -> int:
    def own(member: Member) -> int:
        if member.suite and member.suite.misfit:
            return MachineError.exit_code
        return 1 if member.error or not member.run else member.run.exit_code

    return gravest(map(own, members))
