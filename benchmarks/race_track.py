"""In the race's timing process: fills a kernel's buffers with noise, times its tiles and splits the best launch."""

import time
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from gpubench.backends import Kernel, Tile, kernel_for, load_backend
from gpubench.backends.kernel import Declined
from gpubench.backends.registry import backends, baseline_backend
from gpubench.devices import Device, open_device
from gpubench.devices.memory import keep_freed_memory
from gpubench.measure.bench import device_bytes
from gpubench.measure.buffers import TensorBuffer
from gpubench.measure.stopping import WARM_UP_S, Stopping
from gpubench.measure.timing import Timer, measure
from gpubench.ops import Case

_SCREEN = Stopping(3, 9, seconds=0.05, precision=0.01)
_FINAL = Stopping(5, 50, seconds=0.2, precision=0.003)
_PERIOD = 1_000_003  # values of noise, which then repeat. A prime, so that no two rows are alike


@cache
def _device(name: str) -> Device:
    keep_freed_memory()
    device = open_device(name)
    if backends()[baseline_backend()].is_installed:
        load_backend(baseline_backend())  # before any of our kernels runs, or it gets the system's OpenMP
    return device


@cache
def _noise(dtype: np.dtype, is_positive: bool) -> np.ndarray:
    values = np.random.default_rng(0).uniform(-1, 1, _PERIOD)
    return (1 + values / 2 if is_positive else values).astype(dtype).view(np.uint8)


def fill_with_noise(device: Device, array: Any, is_positive: bool) -> None:
    """Zeros would draw less power, and so run at a higher clock. The host makes one period, and the device the rest."""
    raw = array.reshape(-1).view(np.uint8)
    period = _noise(array.dtype, is_positive)[: raw.size]
    device.upload(raw[: period.size], period)
    done = period.size
    while more := min(done, raw.size - done):
        device.copy(raw[done : done + more], raw[:more])
        done += more


def _arrays(device: Device, kernel: Kernel) -> dict[str, Any]:
    arrays, integers = {}, kernel.case.op.integers()
    for name, tensor in (kernel.inputs | kernel.outputs).items():
        is_read = name in kernel.inputs
        buffer = TensorBuffer(device, kernel.case, tensor, kernel.buffer_layout, is_read, name in kernel.outputs)
        if is_read and not tensor.is_integer:
            fill_with_noise(device, buffer.array, is_positive=tensor.always_float32)  # statistics and scales
        else:
            buffer.set(integers.get(name))
        arrays[name] = buffer.array
    device.synchronize()
    return arrays


def _parts_us(device: Device, timer: Timer) -> dict[str, float]:
    """The microseconds of each kernel of one cold launch, from CUPTI; on a CPU, of each of PyTorch's operators."""
    import torch

    kind = device.info.kind.upper()
    if kind == "CUDA" and not torch.cuda.is_available():
        return {}
    if kind == "CUDA":
        device.flush()
    device.synchronize()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as trace:
        timer.replay()
        device.synchronize()
    parts: Counter[str] = Counter()
    for event in trace.events():
        if event.device_type.name == kind and event.cpu_parent is None:
            parts[event.name] += event.time_range.elapsed_us()
    return dict(parts)


def _race(device: Device, kernel: Kernel, tiles: list[Tile], seconds: float) -> dict[str, Any]:
    arrays, ends, trials = _arrays(device, kernel), time.monotonic() + seconds, list[dict[str, Any]]()
    best: tuple[float, Tile, Timer, Any] | None = None
    for tile in tiles:
        if best and time.monotonic() > ends:
            break
        trial: dict[str, Any] = {"tile": tile, "cost": float(kernel.cost(tile))}
        trials.append(trial)
        try:
            workspace = device.allocate(max(kernel.workspace_bytes(tile), 1))
            launch = kernel.bind(tile, arrays | {"workspace": workspace})
            launch(device.stream)
        except Exception as error:  # compilers and libraries refuse a tile with errors of every type
            trial["declined" if isinstance(error, Declined) else "error"] = str(error)
            continue
        finally:
            device.synchronize()  # a fault of the device is raised here, and ends the heat
        timer = Timer(device, launch, flush=device.info.kind == "cuda")
        (series,) = measure([timer], _SCREEN)
        trial |= {"ms": series.median_ms, "usage": launch.usage}
        if not best or series.median_ms < best[0]:
            best = series.median_ms, tile, timer, workspace
    if not best:
        return {"trials": trials} | {why: trials[0][why] for why in ("declined", "error") if why in trials[0]}
    _, tile, timer, _ = best
    (series,) = measure([timer], _FINAL, WARM_UP_S)
    found = {"ms": series.median_ms, "tile": tile, "method": timer.method, "late": series.late, "trials": trials}
    with suppress(ImportError, RuntimeError):  # there is no PyTorch, or CUPTI is not allowed here
        found["parts_us"] = _parts_us(device, timer)
    return found


def run_heat(device_name: str, backend: str, case: Case, tiles: list[Tile], seconds: float) -> dict[str, Any]:
    """Times the tiles in turn for up to `seconds`, and then the fastest again, so that its luck does not count."""
    device = _device(device_name)
    kernel = kernel_for(backend, case, device.info)
    if device_bytes(kernel, tiles[0]) > device.free_bytes():
        return {"declined": "it does not fit in the device's memory"}
    found = _race(device, kernel, tiles, seconds)
    kernel.release()
    return found
