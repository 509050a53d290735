"""Ties a child process's life to its parent's, so that not even SIGKILL leaves one behind."""

import ctypes
import os
import signal
import sys
import threading
import time

import psutil


def exit_with_parent(from_main_thread: bool = False) -> None:
    """Ends this process when its parent ends. `from_main_thread` promises that the starting thread outlives it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if from_main_thread and sys.platform == "linux":
        # The kernel delivers this even while a hung CPU kernel holds the GIL, which would starve the watcher below.
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    parent = psutil.Process(os.getppid())

    def watch() -> None:
        while os.getppid() == parent.pid and parent.is_running():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
