"""Which devices of a fleet tune, and which wait for their tiles. Like cards must run like kernels to be compared."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpubench.fleet.member import Member
from gpubench.results import FAILED, Run

# A card that fails may be a sick one, so another of its kind tunes. If that fails too, the fault is likely a kernel's.
_MOST_TUNERS = 2


class Start(NamedTuple):
    member: Member
    tiles: Run | None = None  # to run at, untuned

    def keywords(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"retune": False} if self.tiles else options


class Lineup:
    def __init__(self, members: Iterable[Member], options: dict[str, Any]) -> None:
        tunes = options.get("tune", True) and options.get("tiles_from") is None
        self._waiting: dict[object, list[Member]] = defaultdict(list)
        self._tuners: dict[object, list[Member]] = defaultdict(list)
        for member in members:
            if member.device:
                self._waiting[_kind(member) if tunes else member].append(member)

    def first(self) -> list[Start]:
        """One device of each kind, or every device if nothing is to be tuned."""
        return [self._next_tuner(kind) for kind in self._waiting]

    def after(self, member: Member) -> list[Start]:
        """Those that can start now that this one has ended."""
        kind = _kind(member)
        if not self._waiting.get(kind):
            return []
        if not _is_sound(member.run) and len(self._tuners[kind]) < _MOST_TUNERS:
            return [self._next_tuner(kind)]
        whole = [tuner.run for tuner in self._tuners[kind] if tuner.run and tuner.run.complete]
        tiles = max(whole, key=lambda run: sum(case.status == "ok" for case in run.cases), default=None)
        return [Start(waiting, tiles) for waiting in self._waiting.pop(kind)]

    def _next_tuner(self, kind: object) -> Start:
        self._tuners[kind].append(self._waiting[kind].pop(0))
        return Start(self._tuners[kind][-1])


def _kind(member: Member) -> object:
    return member.device and (member.device.name, member.device.architecture, member.device.units)


def _is_sound(run: Run | None) -> bool:
    """Whether it has a tile for every case that its kind can run."""
    is_lacking = run and any(case.status in FAILED or "too_large" in case.flags for case in run.cases)
    return bool(run and run.complete and not is_lacking)
