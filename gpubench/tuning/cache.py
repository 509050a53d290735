"""Remembers every trial of one case on one device, and what the last search of it concluded.

A case's file is a log of JSON lines. The cause of any failure may have been chance, or outside the kernel's
fingerprint, so the next run tries that tile again.
"""

import json
from collections.abc import Callable

import msgspec

from gpubench.cache import append_line, cache_dir, logged_lines
from gpubench.results.format import Baseline, Trial
from gpubench.results.store import encoded


class Conclusion(msgspec.Struct, kw_only=True):
    space: str  # a digest of what was searched
    trials: int  # how many were allowed
    seconds: float | None  # the time allowed, if that is what ended the search
    tile: dict[str, int]
    baseline: Baseline | None
    median_ms: float | None = None  # the winner's, at full size


class _Line(msgspec.Struct, kw_only=True):
    trial: Trial | None = None
    seconds: float = 0.0  # that the trial took
    conclusion: Conclusion | None = None
    acquitted: dict[str, int] | None = None  # a tile that was wrong, and has since passed every check
    forget: bool = False  # everything before this line


def tile_key(tile: dict[str, int]) -> str:
    return json.dumps(tile, sort_keys=True)


class TrialCache:
    def __init__(self, key: str, warn: Callable[[str], None]) -> None:
        self.trials: dict[str, Trial] = {}
        self.to_retry: dict[str, dict[str, int]] = {}
        self.wrong: dict[str, Trial] = {}  # until the tile is acquitted
        self.conclusions: dict[str, Conclusion] = {}
        self.longest_s = 0.0  # of the trials that worked
        self._path, self._warn = cache_dir() / "trials" / f"{key}.jsonl", warn
        for text in logged_lines(self._path):
            try:
                self._apply(msgspec.json.decode(text, type=_Line), cached=True)
            except (ValueError, RecursionError):
                warn(f"some entries in the cache in {cache_dir()} are corrupt; those trials run again.")

    def _apply(self, line: _Line, cached: bool) -> None:
        if line.forget:
            self.trials, self.to_retry, self.wrong, self.conclusions, self.longest_s = {}, {}, {}, {}, 0.0
        if trial := line.trial:
            key = tile_key(trial.tile)
            if cached and trial.status != "ok":
                self.trials.pop(key, None)
                self.to_retry[key] = trial.tile
            else:
                self.to_retry.pop(key, None)
                self.trials[key] = msgspec.structs.replace(trial, cached=cached)
            if trial.status == "wrong":
                self.wrong[key] = trial
            elif trial.status == "ok":
                self.longest_s = max(self.longest_s, line.seconds)
        if line.acquitted is not None:
            self.wrong.pop(tile_key(line.acquitted), None)
        if line.conclusion:
            self.conclusions[line.conclusion.space] = line.conclusion

    def _add(self, line: _Line) -> None:
        self._apply(line, cached=False)
        append_line(self._path, encoded(line).decode(), self._warn)

    def add(self, trial: Trial, seconds: float = 0.0) -> None:
        self._add(_Line(trial=trial, seconds=round(seconds, 3)))

    def acquit(self, tile: dict[str, int]) -> None:
        self._add(_Line(acquitted=tile))

    def conclude(self, conclusion: Conclusion) -> None:
        self._add(_Line(conclusion=conclusion))

    def forget(self) -> None:
        self._add(_Line(forget=True))
