"""Finds out whether this machine can run gpubench, by trying."""

import tempfile
from typing import Literal, NamedTuple

from gpubench.backends.registry import backends
from gpubench.cache import cache_dir
from gpubench.devices import DeviceInfo, parse_device
from gpubench.devices.driver import query_driver
from gpubench.devices.toolchain import conflicts, installed
from gpubench.errors import MachineError, install_hint
from gpubench.ops import Case, Matmul
from gpubench.worker import Failed, Job, Skipped, Supervisor, WorkerFailure
from gpubench.worker.requests import Confirm, ListDevices, MakePlan, Open, Sampling

_MIG = (
    "this is one instance of a partitioned GPU. Its clocks, power and temperature are the whole board's; energy and "
    "other instances' processes cannot be told apart from its own, so they are not recorded"
)


class Diagnosis(NamedTuple):
    check: str
    status: Literal["ok", "note", "failed"]
    detail: str


def find_devices(gpus: bool = True) -> list[DeviceInfo]:
    """Lists this machine's devices, the CPU last."""
    with Supervisor() as worker:
        try:
            return worker.ask(ListDevices(gpus))
        except WorkerFailure as failure:
            raise MachineError(f"the devices cannot be listed: {failure}. gpubench doctor says more.") from None


def _cache() -> Diagnosis:
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        return Diagnosis("cache", "note", f"cannot write to {cache_dir()} ({error.strerror}); set GPUBENCH_CACHE_DIR")
    return Diagnosis("cache", "ok", str(cache_dir()))


def _backend(name: str, device: DeviceInfo) -> Diagnosis:
    job = Job(Case(Matmul(m=24, n=40, k=56), "forward", backends()[name].dtypes[0]), name, label="doctor")
    fix = "Reinstall the CUDA extra that suits the driver in a fresh environment. " if device.kind == "cuda" else ""
    try:
        with Supervisor(Open(device.label, (name,))) as worker:
            plan = worker.ask(MakePlan(job))
            if isinstance(plan, Skipped):
                return Diagnosis(name, "note", plan.reason)
            found = worker.ask(Confirm(job, plan.start, None, Sampling(samples=3)))
    except MachineError as error:
        return Diagnosis(name, "failed", str(error))
    except WorkerFailure as failure:
        return Diagnosis(name, "failed", f"{failure}. {fix}GPUBENCH_DEBUG=1 shows the traceback.")
    if isinstance(found, Failed | Skipped):
        return Diagnosis(name, "failed", found.reason)
    return Diagnosis(
        name, "ok", f"a kernel compiled, ran, matched the reference and was timed by {found.timing.method}"
    )


def _packages(wanted: str) -> list[Diagnosis]:
    driver = query_driver()
    on_gpu = driver.capabilities and parse_device(wanted)[0] != "cpu"
    return [Diagnosis("packages", "failed", problem) for problem in conflicts(installed(), driver)] if on_gpu else []


def examine(wanted: str) -> list[Diagnosis]:
    parse_device(wanted)
    findings = [_cache(), *_packages(wanted)]
    try:
        with Supervisor(Open(wanted)) as worker:
            hello = worker.hello()
    except MachineError as error:
        return [*findings, Diagnosis("device", "failed", str(error))]
    device = hello.device
    findings.append(
        Diagnosis(
            "software", "ok", ", ".join(f"{name} {version}" for name, version in hello.software.items() if version)
        )
    )
    if device.kind == "cpu" and wanted == "auto":
        findings.append(Diagnosis("GPU", "note", "no NVIDIA GPU is visible, so runs use the CPU"))
    findings.append(Diagnosis("device", "ok", f"{device.label}: {device.name}, {device.architecture}"))
    if "MIG" in device.name:
        findings.append(Diagnosis("MIG", "note", _MIG))
    for name, backend in backends().items():
        if device.kind not in backend.devices or backend.spans_devices:  # which the suite collectives tests
            continue
        if backend.is_installed:
            findings.append(_backend(name, device))
        else:
            purpose = ", for the vendor's times" if backend.is_baseline else ""
            findings.append(Diagnosis(name, "note", f"optional{purpose}: {install_hint(backend.extra or name)}"))
    return findings
