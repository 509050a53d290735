"""What runs on a Dask worker."""

import os
import pickle
import platform
import tempfile
import threading
from pathlib import Path
from typing import Any

import distributed
import filelock
from msgspec.structs import asdict

from gpubench.devices import DeviceInfo
from gpubench.errors import GpubenchError, MachineError
from gpubench.files import digest
from gpubench.fleet.member import Relay, State, chosen_devices, run_one
from gpubench.plugin import load_plugins
from gpubench.results.store import encoded

HEARTBEAT_S = 1.0


def list_devices(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"devices": [asdict(device) for device in chosen_devices(options)]}
    except GpubenchError as error:
        return {"error": str(error)}


def measure(
    channel: str, device: dict[str, Any], suite: bytes, options: dict[str, Any], tiles: bytes | None
) -> dict[str, Any]:
    """Runs the suite on one device. It reports its state on `channel`, and stops when the event of that name is set."""
    worker, info, ended, stopped = distributed.get_worker(), DeviceInfo(**device), threading.Event(), threading.Event()
    cancelled = distributed.Event(channel, distributed.get_client())
    distributed.secede()  # a worker of one thread may have several GPUs

    def send(state: State) -> None:
        if stopped.is_set():
            raise MachineError("it was interrupted")
        if state.warning:
            worker.log_event(channel, list(state))

    relay = Relay(send)

    def beat() -> None:
        while not (ended.wait(HEARTBEAT_S) or stopped.is_set()):
            worker.log_event(channel, list(relay.state))
            if cancelled.is_set():
                stopped.set()

    # Held across processes, so that neither another worker nor another user's command can share the device.
    lock = filelock.FileLock(
        Path(tempfile.gettempdir(), f"gpubench-{digest(info.uuid or platform.node())}.lock"), mode=0o666
    )
    threading.Thread(target=beat, daemon=True).start()
    try:
        load_plugins(options.get("plugins", ()))
        _acquire(lock, relay)
        with tempfile.TemporaryDirectory() as folder:
            own = {"out": Path(folder, "result.json"), "tiles_from": Path(folder, "tiles.json") if tiles else None}
            Path(folder, "tiles.json").write_bytes(tiles or b"")
            run, error = run_one(pickle.loads(suite), info, options | own, relay)
        return {"run": run and encoded(run), "error": error}
    except (GpubenchError, OSError) as failure:
        return {"run": None, "error": str(failure)}
    finally:
        ended.set()
        lock.release()


def _acquire(lock: Any, relay: Relay) -> None:
    while True:
        try:
            lock.acquire(timeout=HEARTBEAT_S)
            return
        except filelock.Timeout:
            relay.working(f"waiting for another run to release {os.fspath(lock.lock_file)}", None)
