"""What the Triton mixture of experts executes at its default tiles. Run it under the simulator.

    python -m benchmarks.expert_counters [--weights plain]... [--part decode]...

The experts are those of Qwen3-30B-A3B, but fewer. Bytes are whole sectors of every request of all of its launches.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.counters import count
from gpubench.backends import kernel_for
from gpubench.backends.triton.compiler import compile_kernel
from gpubench.backends.triton.moe import TritonMoe
from gpubench.devices import Device, open_device
from gpubench.ops import Case, Moe, Vector
from gpubench.ops.quantised import FORMATS

MOST_TRAFFIC, MOST_WORK = 1.2, 1.3
# Tokens, experts, and a token's experts.
PARTS = {"decode": [(1, 16, 8), (8, 16, 2)], "prompt": [(1024, 2, 1)]}


def line(device: Device, trace: Path, part: str, kernel: TritonMoe, op: Moe) -> tuple[str, bool]:
    case = kernel.case
    tile, counters = count(device, trace, "triton", case)
    name = f"{op.weights or 'plain'} {op.batch} tokens, {op.chosen} of {op.experts} experts {list(tile.values())}"
    if part == "decode":
        moved = counters["global_sector_bytes"] / (case.weight_bytes * op.chosen / op.experts)
        figures, is_met = f"{moved:.3f} times the chosen experts' bytes", moved <= MOST_TRAFFIC
    else:
        work, sm = counters["flops"] / case.flops, device.info.sm
        products = [call.program for call in kernel.calls(tile) if call.program.source == kernel.main_source]
        has_wgmma = all("wgmma.mma_async" in compile_kernel(one, sm).asm["ptx"] for one in products)
        figures = f"{work:.3f} times its work, {'wgmma' if has_wgmma else 'no wgmma'}"
        is_met = work <= MOST_WORK and (has_wgmma or sm != 90)
    return f"{name}: {figures}, local {counters['local_bytes']}", is_met and not counters["local_bytes"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", action="append", choices=["plain", *FORMATS])
    parser.add_argument("--part", action="append", choices=PARTS)
    arguments, missed = parser.parse_args(), False
    shapes = [(part, *shape) for part in arguments.part or PARTS for shape in PARTS[part]]
    with tempfile.NamedTemporaryFile() as file:
        os.environ["SIMGPU_TRACE"], trace = file.name, Path(file.name)
        device = open_device("cuda")
        if not trace.stat().st_size:
            sys.exit("Nothing was traced: run this under the simulator.")
        for weights in arguments.weights or ["plain", *FORMATS]:
            for part, tokens, experts, active in shapes:
                sizes = {"input": Vector(features=2048), "units": 768, "experts": experts, "active": active}
                op = Moe.model_validate(sizes | {"batch": tokens, "weights": weights if weights in FORMATS else None})
                kernel = kernel_for("triton", Case(op, "forward", "bfloat16"), device.info)
                assert isinstance(kernel, TritonMoe)
                if reason := kernel.unsupported():
                    print(reason)
                    break
                text, is_met = line(device, trace, part, kernel, op)
                print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
                missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
