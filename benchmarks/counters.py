"""Counts what the GPU kernels execute at their default tiles. Run it under the simulator, which traces them."""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gpubench.backends import kernel_for
from gpubench.devices import Device, open_device
from gpubench.measure.bench import Bench, Reference
from gpubench.ops import (
    Activation,
    AvgPool,
    BatchNorm,
    Case,
    Conv,
    Dense,
    GroupNorm,
    Image,
    LayerNorm,
    Lrn,
    Matmul,
    MaxPool,
    Op,
    RmsNorm,
    Sequences,
    Softmax,
    Vector,
)

CONV = Conv(input=Image(channels=128, height=5, width=5), batch=128, filters=128, kernel=3, padding=1, relu=True)
MAP = Image(channels=32, height=27, width=27)
TOKENS = Sequences(steps=256, features=1024)
STREAMING: list[Op] = [
    AvgPool(input=MAP, batch=128, kernel=(3, 3), stride=(2, 2)),
    MaxPool(input=MAP, batch=128, kernel=(3, 3), stride=(2, 2)),
    Lrn(input=MAP, batch=128, size=5),
    LayerNorm(input=TOKENS, batch=4),
    RmsNorm(input=TOKENS, batch=4),
    Softmax(input=TOKENS, batch=4),
    Activation(input=TOKENS, batch=4, function="silu", gated=True),
    BatchNorm(input=MAP, batch=64),
    GroupNorm(input=Image(channels=64, height=32, width=32), batch=8, groups=8),
]
DEPTHWISE = [
    Conv(
        input=Image(channels=channels, height=side, width=side),
        batch=batch,
        filters=channels,
        groups=channels,
        **window,
    )
    for channels, side, batch in ((144, 56, 1), (576, 14, 1), (16, 56, 32), (240, 7, 32))
    for window in ({"kernel": (3, 3), "padding": 1, "bias": False, "stride": stride} for stride in (1, 2))
    if side > 7 or window["stride"] == 1
]
DECODE: list[Op] = [
    *(Matmul(m=rows, n=4096, k=4096, transpose_b=True) for rows in (1, 8, 16)),
    Matmul(m=1, n=1024, k=128, transpose_b=True, count=32),
    Matmul(m=1, n=128, k=1024, count=32),
    *(Dense(input=Vector(features=1024), batch=rows, units=4096) for rows in (1, 7)),
]
SMALL_BATCHES = [
    Conv(input=Image(channels=channels, height=side, width=side), batch=batch, filters=channels, kernel=3, padding=1)
    for channels, side in ((64, 14), (128, 7))
    for batch in (1, 7)
]
PRECISIONS = (("cupy", "float32"), ("cupy", "float16"), ("numba", "float32"))
MOST_WORK, MOST_TRAFFIC, LEAST_SECTORS = 1.5, 1.5, 0.85
LEAST_ARITHMETIC = {"cupy": 0.65, "numba": 0.50}


def count(device: Device, trace: Path, backend: str, case: Case) -> tuple[dict[str, int], Counter[str]]:
    """The default tile, and the counters of all of one launch's kernels."""
    kernel = kernel_for(backend, case, device.info)
    tile, totals = kernel.default_tile({}), Counter[str]()
    bench = Bench(device, kernel, Reference(case))
    bound, seen = bench.bind(tile), trace.stat().st_size  # loading the inputs launches kernels too
    bound.timer.launch(device.stream)
    device.synchronize()
    for line in trace.read_bytes()[seen:].splitlines():
        if (event := json.loads(line))["type"] == "launch":
            totals.update({name: value for name, value in event.items() if isinstance(value, int)})
    return tile, totals


Count = Callable[[str, Case], tuple[dict[str, int], Counter[str]]]
Line = tuple[str, bool | None]  # a figure, and whether it meets its target


def products(count: Count) -> Iterator[Line]:
    for backend, least in LEAST_ARITHMETIC.items():
        for pass_ in CONV.passes:
            tile, c = count(backend, Case(CONV, pass_))
            arithmetic, used = c["fp32_instructions"] / c["instructions"], c["global_bytes"] / c["global_sector_bytes"]
            wavefronts = c["shared_wavefronts"] / c["shared_ideal_wavefronts"]
            stray = c["local_bytes"] + c["fp64_instructions"]
            yield (
                f"{backend} conv {pass_} {list(tile.values())}: arithmetic {arithmetic:.1%}, sectors used {used:.1%}, "
                f"wavefronts {wavefronts:.3f}, local or float64 {stray}",
                arithmetic >= least and used >= LEAST_SECTORS and wavefronts <= 1.2 and not stray,
            )


def streaming(count: Count) -> Iterator[Line]:
    for backend in LEAST_ARITHMETIC:
        for case in (Case(op, pass_) for op in STREAMING for pass_ in op.passes):
            tile, c = count(backend, case)
            moved = c["global_sector_bytes"] / case.bytes
            yield f"{backend} {case.op.name} {case.pass_} {list(tile.values())}: {moved:.2f} times its bytes", None


def _each(count: Count, passes: list[tuple[Op, str]]) -> Iterator[tuple[str, Case, Counter[str]]]:
    for backend, dtype in PRECISIONS:
        for case in (Case(op, pass_, dtype) for op, pass_ in passes):
            tile, counters = count(backend, case)
            shapes = " ".join(
                "x".join(map(str, tensor.shape)) for tensor in case.tensors.values() if len(tensor.shape) > 1
            )
            yield f"{backend} {dtype} {case.pass_} {shapes} {list(tile.values())}", case, counters


def _useful(count: Count, passes: list[tuple[Op, str]]) -> Iterator[Line]:
    for name, case, c in _each(count, passes):
        work, moved = c["flops"] / case.op.useful_flops(case.pass_), c["global_sector_bytes"] / case.bytes
        is_met = work <= MOST_WORK and moved <= MOST_TRAFFIC and not c["local_bytes"]
        yield f"{name}: {work:.2f} times its work, {moved:.2f} times its bytes, local {c['local_bytes']}", is_met


def depthwise(count: Count) -> Iterator[Line]:
    return _useful(count, [(op, pass_) for op in DEPTHWISE for pass_ in op.passes])


def decode(count: Count) -> Iterator[Line]:
    return _useful(count, [(op, "forward") for op in DECODE])


def small_batches(count: Count) -> Iterator[Line]:
    for name, _, c in _each(count, [(op, pass_) for op in SMALL_BATCHES for pass_ in op.passes]):
        used = c["global_bytes"] / c["global_sector_bytes"]
        yield f"{name}: sectors used {used:.1%}", used >= LEAST_SECTORS


def main() -> int:
    parts = {part.__name__: part for part in (products, streaming, depthwise, decode, small_batches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=parts)
    with tempfile.NamedTemporaryFile() as file:
        os.environ["SIMGPU_TRACE"], trace = file.name, Path(file.name)
        chosen, device, missed = parser.parse_args().part or parts, open_device("cuda"), False
        if not trace.stat().st_size:
            sys.exit("Nothing was traced: run this under the simulator.")
        for name in chosen:
            for text, is_met in parts[name](partial(count, device, trace)):
                print(text if is_met is None else f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
                missed |= is_met is not None and not is_met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
