"""Counts what the float32 GPU kernels execute at their default tiles. Run it under the simulator, which traces them."""

import json
import os
import sys
import tempfile
from collections import Counter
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
    GroupNorm,
    Image,
    LayerNorm,
    Lrn,
    MaxPool,
    Op,
    RmsNorm,
    Sequences,
    Softmax,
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
LEAST_ARITHMETIC = {"cupy": 0.65, "numba": 0.50}


def count(device: Device, backend: str, case: Case, trace: Path) -> tuple[dict[str, int], Counter[str]]:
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


def main() -> int:
    with tempfile.NamedTemporaryFile() as file:
        os.environ["SIMGPU_TRACE"], trace = file.name, Path(file.name)
        device, missed = open_device("cuda"), False
        if not trace.stat().st_size:
            sys.exit("Nothing was traced: run this under the simulator.")
        for backend, least in LEAST_ARITHMETIC.items():
            for pass_ in CONV.passes:
                tile, c = count(device, backend, Case(CONV, pass_), trace)
                arithmetic, used = (
                    c["fp32_instructions"] / c["instructions"],
                    c["global_bytes"] / c["global_sector_bytes"],
                )
                wavefronts, stray = (
                    c["shared_wavefronts"] / c["shared_ideal_wavefronts"],
                    c["local_bytes"] + c["fp64_instructions"],
                )
                met = arithmetic >= least and used >= 0.85 and wavefronts <= 1.2 and not stray
                missed |= not met
                print(
                    f"{backend} conv {pass_} {list(tile.values())}: arithmetic {arithmetic:.1%}, "
                    f"sectors used {used:.1%}, "
                    f"wavefronts {wavefronts:.3f}, local or float64 {stray}: {'met' if met else 'MISSED'}"
                )
            for case in (Case(op, pass_) for op in STREAMING for pass_ in op.passes):
                tile, c = count(device, backend, case, trace)
                moved = c["global_sector_bytes"] / case.bytes
                print(
                    f"{backend} {case.op.name} {case.pass_} {list(tile.values())}: requests {moved:.2f} times its bytes"
                )
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
