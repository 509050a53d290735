"""The host's memory: how much is free, and whether this process keeps what it has freed."""

import ctypes
import platform
from pathlib import Path

import psutil

_GLIBC = ctypes.CDLL(None) if platform.system() == "Linux" and hasattr(ctypes.CDLL(None), "malloc_trim") else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def free_host_bytes() -> int:
    """Memory that can be had without swapping or passing a container's limit."""
    available = int(psutil.virtual_memory().available)
    try:
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(available, int((group / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return available


def keep_freed_memory() -> None:
    """Has malloc reuse large blocks. Filling fresh pages takes a virtual machine up to 15 times as long."""
    if _GLIBC:
        for setting, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            _GLIBC.mallopt(setting, value)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
