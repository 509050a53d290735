"""What the Triton kernels for quantised weights execute at their default tiles. Run it under the simulator.

    python -m benchmarks.quantised [--weights int4]...

Bytes are whole sectors of every request, so each block's reading of the activations counts, though a cache has them.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.counters import count
from gpubench.backends import kernel_for
from gpubench.devices import open_device
from gpubench.ops import Case, Dense, Vector
from gpubench.ops.quantised import FORMATS

MOST_TRAFFIC, MOST_WORK = 1.2, 1.3
DECODING, PROMPT = [(1, 4096, 4096), (8, 4096, 4096)], (512, 512, 1024)  # tokens, features and units


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", action="append", choices=FORMATS)
    with tempfile.NamedTemporaryFile() as file:
        os.environ["SIMGPU_TRACE"], trace = file.name, Path(file.name)
        chosen, device, missed = parser.parse_args().weights or FORMATS, open_device("cuda"), False
        if not trace.stat().st_size:
            sys.exit("Nothing was traced: run this under the simulator.")
        for weights in chosen:
            for tokens, features, units in (*DECODING, PROMPT):
                op = Dense(input=Vector(features=features), batch=tokens, units=units, bias=False, weights=weights)
                case = Case(op, "forward", "bfloat16")
                if reason := kernel_for("triton", case, device.info).unsupported():
                    print(reason)
                    break
                tile, counters = count(device, trace, "triton", case)
                if (tokens, features, units) == PROMPT:
                    ratio, most, what = counters["flops"] / case.flops, MOST_WORK, "its work"
                else:
                    ratio, most, what = counters["global_sector_bytes"] / case.weight_bytes, MOST_TRAFFIC, "its weights"
                is_met = ratio <= most and not counters["local_bytes"]
                print(
                    f"{weights} {tokens}x{features}x{units} {list(tile.values())}: {ratio:.3f} times {what}, "
                    f"local {counters['local_bytes']}: {'met' if is_met else 'MISSED'}",
                    flush=True,
                )
                missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
