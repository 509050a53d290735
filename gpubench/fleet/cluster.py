"""Every device of an existing Dask cluster. Dask carries the tasks and their news; nothing here opens a socket."""

import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import distributed
from msgspec.structs import asdict

from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, MachineError
from gpubench.fleet.lineup import Lineup, Start
from gpubench.fleet.member import Member, Source, State, Watcher, assign, prepared, save
from gpubench.results import read_run
from gpubench.results.store import decoded, encoded
from gpubench.units import listing
from gpubench.version import __version__

DEFAULT_STALL_S = 60.0
_POLL_S = 0.25


def _by_value() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Nested functions travel as code, so neither the scheduler nor a worker needs gpubench to receive them."""

    def identify() -> tuple[str, str | None]:
        import platform

        try:
            import gpubench
        except ImportError:
            return platform.node(), None
        return platform.node(), gpubench.__version__

    def remotely(name: str, arguments: bytes) -> Any:
        import pickle

        from gpubench.fleet import remote

        return getattr(remote, name)(*pickle.loads(arguments))

    return identify, remotely


@dataclass(eq=False)
class _Task:
    worker: str  # its address
    future: Any
    heard: float


class _Cluster:
    def __init__(self, client: Any, stall_s: float) -> None:
        self.client, self._stall_s = client, stall_s
        self.identify, self._remotely = _by_value()

    def workers(self) -> dict[str, Any]:
        return dict(self.client.scheduler_info(n_workers=-1)["workers"])

    def submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> _Task:
        return _Task(worker, self.client.submit(function, *arguments, workers=[worker], pure=False), time.monotonic())

    def call(self, worker: str, name: str, *arguments: Any) -> _Task:
        return self.submit(worker, self._remotely, name, pickle.dumps(arguments))

    def wait(self, tasks: list[_Task], ended: Callable[[_Task, Any, str | None], None]) -> None:
        """Gives each task's answer as it arrives, or why there will be none. Dask itself would wait for ever.

        `tasks` is emptied as they end, and `ended` may add more.
        """
        while tasks:
            time.sleep(_POLL_S)
            try:
                alive = set(self.client.nthreads())
            except Exception as error:  # Dask has many types for a connection that has closed
                alive, gone = set(), f"the scheduler was lost ({type(error).__name__})"
            else:
                gone = "its Dask worker died or left the cluster"
            for task in list(tasks):
                answer, problem = None, None
                if task.worker not in alive:
                    problem = gone
                elif task.future.done():
                    answer, problem = self._answer(task)
                elif time.monotonic() - task.heard > self._stall_s:
                    problem = f"it stalled: nothing was heard from it for {self._stall_s:g} s (--stall)"
                else:
                    continue
                tasks.remove(task)
                with suppress(Exception):  # or a worker that came back at the same address would run it again
                    task.future.cancel()
                ended(task, answer, problem)

    async def _fetch(self, future: Any) -> Any:
        return await self.client.gather(future, asynchronous=True)

    def _answer(self, task: _Task) -> tuple[Any, str | None]:
        try:
            # Future.result's own timeout does not cover fetching the answer from a worker that has since frozen.
            return self.client.sync(self._fetch, task.future, callback_timeout=self._stall_s), None
        except Exception as error:
            return None, f"its task failed: {type(error).__name__}: {error}"

    def ask(self, tasks: list[_Task]) -> dict[str, tuple[Any, str | None]]:
        answers: dict[str, tuple[Any, str | None]] = {}
        self.wait(list(tasks), lambda task, answer, problem: answers.update({task.worker: (answer, problem)}))
        return {task.worker: answers[task.worker] for task in tasks}


def _members(cluster: _Cluster, options: dict[str, Any], watcher: Watcher) -> dict[Member, str]:
    """Each device once, with the worker that will run it, and each machine that cannot take part."""
    workers = cluster.workers()
    if not workers:
        raise MachineError("--cluster: the scheduler has no workers")
    names = {address: f"worker {about['name']} at {about['host']}" for address, about in workers.items()}
    greetings = cluster.ask([cluster.submit(address, cluster.identify) for address in workers])
    hosts = {address: answer for address, (answer, _) in greetings.items() if answer}
    others = sorted({f"{host} has {version or 'none'}" for host, version in hosts.values() if version != __version__})
    if others:
        raise MachineError(f"--cluster: every machine needs gpubench version {__version__}, but {listing(others, 10)}")
    surveys = greetings | cluster.ask([cluster.call(address, "list_devices", options) for address in hosts])
    members, seen = dict[Member, str](), set[object]()
    for address, (answer, problem) in surveys.items():
        host = hosts[address][0] if address in hosts else names[address]
        if problem := problem or answer.get("error"):
            failed = Member(host, None, error=problem)
            members[failed] = address
            watcher.ended(failed)
        for device in () if problem else (DeviceInfo(**fields) for fields in answer["devices"]):
            if (identity := device.uuid or (host, workers[address]["host"])) not in seen:
                seen.add(identity)
                # Workers that each see one GPU of a host all call it cuda:0.
                is_taken = any(other.name == f"{host} {device.label}" for other in members)
                members[Member(f"{host} ({names[address]})" if is_taken else host, device)] = address
    return members


class _Client(distributed.Client):
    def __del__(self) -> None:
        """Dask's own would wait a minute to close a client that never connected."""


def _connect(address: str, tls: dict[str, Path | None]) -> Any:
    given = {name: str(path) for name, path in tls.items() if path}
    for path in given.values():
        if not Path(path).is_file():
            raise InputError(f"--cluster: the TLS file {path} does not exist")
    if not address.strip():  # with none, Dask would start a cluster of its own
        raise InputError("--cluster: give the scheduler's address, such as tcp://head:8786, or its scheduler file")
    where = {"scheduler_file" if Path(address).is_file() else "address": address}
    try:
        security = distributed.Security(require_encryption=True, **given) if given else None
        return _Client(**where, security=security, set_as_default=False)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"--cluster {address}: {error}") from None
    except (OSError, RuntimeError) as error:
        raise MachineError(f"--cluster: cannot connect to the scheduler at {address}: {error}") from None


def run_on_cluster(
    source: Source,
    address: str,
    *,
    watcher: Watcher | None = None,
    stall: float = DEFAULT_STALL_S,
    tls_ca_file: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    **options: Any,
) -> list[Member]:
    """Takes the keywords of `gpubench.run`, but `out` is a folder. Plugins need the same paths everywhere."""
    make, watching = prepared(source, options), watcher or Watcher()
    out, earlier = options.pop("out", None), options.pop("tiles_from", None)
    force = options.pop("force", False)
    tiles = encoded(read_run(earlier)) if earlier else None
    options["plugins"] = [str(Path(path).resolve()) for path in options.get("plugins", ())]
    tls = {"tls_ca_file": tls_ca_file, "tls_client_cert": tls_cert, "tls_client_key": tls_key}
    with _connect(address, tls) as client:
        cluster = _Cluster(client, stall)
        members = _members(cluster, options, watching)
        assign(members, make, out, force)
        lineup = Lineup(members, options | {"tiles_from": earlier})
        tasks: list[_Task] = []
        running: dict[_Task, tuple[Member, str]] = {}  # each task's member and channel

        def begin(start: Start) -> None:
            member, channel = start.member, f"gpubench-{uuid.uuid4().hex}"
            assert member.device is not None
            own_tiles = encoded(start.tiles) if start.tiles else tiles
            suite = pickle.dumps(member.suite)
            arguments = channel, asdict(member.device), suite, start.keywords(options), own_tiles
            task = cluster.call(members[member], "measure", *arguments)
            running[task] = member, channel
            tasks.append(task)

            def hear(event: tuple[float, list[Any]]) -> None:
                if task in running:
                    task.heard, member.state = time.monotonic(), State(*event[1])
                    watching.moved(member)

            client.subscribe_topic(channel, hear)

        def cancel(channel: str) -> None:
            with suppress(Exception):
                distributed.Event(channel, client).set()

        def ended(task: _Task, answer: Any, problem: str | None) -> None:
            member, channel = running.pop(task)
            member.error = problem or answer["error"]
            if problem:
                cancel(channel)
            elif answer["run"]:
                member.run = decoded(answer["run"], member.name)
                save(member, out, force)
            watching.ended(member)
            begin_all(lineup.after(member))

        def begin_all(starts: list[Start]) -> None:
            for start in starts:
                try:
                    begin(start)
                except Exception as error:  # Dask has many types for a connection that has closed
                    start.member.error = f"the scheduler was lost ({type(error).__name__})"
                    watching.ended(start.member)
                    begin_all(lineup.after(start.member))

        try:
            begin_all(lineup.first())
            cluster.wait(tasks, ended)
        finally:
            for _, channel in running.values():
                cancel(channel)
    return list(members)
