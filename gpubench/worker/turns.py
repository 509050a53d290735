"""Has the workers of one machine take turns at whatever needs the links that its GPUs share."""

import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
from filelock import ReadWriteLock

from gpubench.files import digest


def _lock_file() -> Path:
    return Path(tempfile.gettempdir(), f"gpubench-probes-{digest(psutil.Process().username())}.db").resolve()


def turn(is_alone: bool) -> AbstractContextManager[None]:
    """The lock that all of a user's probes on this machine share, held exclusively if `is_alone`."""
    lock = ReadWriteLock(_lock_file())
    return lock.write_lock() if is_alone else lock.read_lock()


def others_waiting() -> int:
    """How many workers wait while this one is alone. Each holds a GPU, but does nothing with it."""
    path, own = str(_lock_file()), psutil.Process()
    others = (one for one in psutil.process_iter(["open_files"]) if one != own)
    return sum(any(file.path == path for file in one.info["open_files"] or ()) for one in others)
