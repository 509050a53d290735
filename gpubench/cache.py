"""Where gpubench's caches live, how their logs are written, and how they are kept small."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from platformdirs import user_cache_path

CACHE_BYTES = 500_000_000  # several thousand GPU kernels
_CACHE_FOLDERS = ("trials", "checks", "ceilings", "cubins", "cpu")
_CACHE_ENDINGS = (".jsonl", ".bin", ".nbi", ".nbc")


def cache_dir() -> Path:
    return Path(os.environ.get("GPUBENCH_CACHE_DIR") or user_cache_path("gpubench")).absolute()


def cache_trouble(error: OSError) -> str:
    """What to tell the user when the cache cannot be written."""
    return (
        f"cannot write to the cache in {cache_dir()} ({error.strerror}), so the next run will compile and tune again. "
        "Set GPUBENCH_CACHE_DIR to move it."
    )


def append_line(path: Path, line: str, warn: Callable[[str], None]) -> None:
    """Adds to a log in the cache with one write, so runs need no lock, and a write cut short spoils only its line."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as log:
            log.write(f"\n{line}\n".encode())
    except OSError as error:
        warn(cache_trouble(error))


def logged_lines(path: Path) -> list[bytes]:
    try:
        return list(filter(None, path.read_bytes().splitlines()))
    except OSError:
        return []


def trim_cache(most_bytes: int = CACHE_BYTES) -> None:
    """Deletes gpubench's oldest files from a cache that has outgrown its limit."""
    with suppress(OSError):  # another run may be trimming it too
        paths = (path for folder in _CACHE_FOLDERS for path in (cache_dir() / folder).rglob("*"))
        files = sorted(((path.stat(), path) for path in paths if path.suffix in _CACHE_ENDINGS), key=_newest_first)
        for kept_bytes, (_, path) in zip(accumulate(stat.st_size for stat, _ in files), files, strict=True):
            if kept_bytes > most_bytes:
                path.unlink()


def _newest_first(file: tuple[os.stat_result, Path]) -> float:
    return -file[0].st_mtime
