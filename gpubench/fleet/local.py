"""Every GPU of this machine, each in a worker process of its own."""

import platform
import queue
import tempfile
import threading
from pathlib import Path
from typing import Any

from gpubench.errors import MachineError
from gpubench.fleet.lineup import Lineup, Start
from gpubench.fleet.member import (
    Member,
    Relay,
    Source,
    State,
    Watcher,
    assign,
    chosen_devices,
    prepared,
    result_path,
    run_one,
)
from gpubench.results import write_run


def run_locally(source: Source, *, watcher: Watcher | None = None, **options: Any) -> list[Member]:
    """Takes the keywords of `gpubench.run`, but `out` is a folder."""
    make, watching, stopped = prepared(source, options), watcher or Watcher(), threading.Event()
    members = [Member(options.get("machine") or platform.node(), device) for device in chosen_devices(options)]
    assign(members, make, options.get("out"), options.get("force", False))
    lineup, ended = Lineup(members, options), queue.SimpleQueue[Member]()

    def work(start: Start) -> None:
        member = start.member

        def send(state: State) -> None:
            if stopped.is_set():
                raise MachineError("it was interrupted")
            member.state = state
            watching.moved(member)

        assert member.device and member.suite
        own = start.keywords(options) | {"out": result_path(member, options.get("out"))}
        try:
            with tempfile.TemporaryDirectory() as folder:
                if start.tiles:
                    own["tiles_from"] = tiles = Path(folder, "tiles.json")
                    write_run(start.tiles, tiles)
                member.run, member.error = run_one(member.suite, member.device, own, Relay(send))
        except OSError as error:
            member.error = f"its tiles could not be written to the temporary folder: {error.strerror}"
        if member.run and not (member.run.path or member.error):
            member.error = "its result could not be saved"
        ended.put(member)

    def begin(starts: list[Start]) -> None:
        # Each result is saved after every case, and a worker ends with this process, so Ctrl-C need not wait for these.
        for start in starts:
            threading.Thread(target=work, args=(start,), daemon=True).start()

    try:
        begin(lineup.first())
        for _ in members:
            member = ended.get()
            watching.ended(member)
            begin(lineup.after(member))
    finally:
        stopped.set()
    return members
