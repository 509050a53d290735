"""What decoding moves through global memory, over the bytes of the cache that it must read. Run it under the simulator.

    python -m benchmarks.cache_traffic [--case NAME]...

The simulator has no L2, so a second block's read of the same keys counts in full. Queries, results, the table and the
parts of split keys all count too. A write is set against its case's own bytes.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.counters import count
from gpubench.devices import open_device
from gpubench.ops import Attention, CacheWrite, Case, Op, RmsNorm, Sequences
from gpubench.ops.key_cache import KeyCache

MOST_TRAFFIC = 1.2
_LATENT = {"kv_heads": 1, "value_size": 512, "shared_values": True, "page": 64}


def _step(kind: type[KeyCache], batch: int, heads: int, size: int, **fields: Any) -> Op:
    return kind(input=Sequences(steps=1, features=heads * size), batch=batch, heads=heads, **fields)


# The batches are for the simulator's 8 multiprocessors. A full-size card is as busy with 16 times as many.
CASES = {
    "plain": ("triton", _step(Attention, 1, 32, 128, kv_heads=8, keys=1152)),
    "paged": ("triton", _step(Attention, 1, 32, 128, kv_heads=8, keys=1152, page=16)),
    "ragged": ("triton", _step(Attention, 3, 32, 128, kv_heads=4, key_lengths=[1500, 90, 700], page=16)),
    "capped": ("triton", _step(Attention, 1, 16, 256, kv_heads=8, keys=1152, page=16, softcap=50)),
    "sinks": ("triton", _step(Attention, 1, 64, 64, kv_heads=8, keys=1152, page=16, sinks=True)),
    "window": ("triton", _step(Attention, 2, 64, 64, kv_heads=8, keys=1150, page=16, sinks=True, window=128)),
    **{f"latent-{heads}": ("triton", _step(Attention, 4, heads, 576, keys=4096, **_LATENT)) for heads in (16, 64, 128)},
    **{f"write-{name}": (name, _step(CacheWrite, 64, 32, 128, kv_heads=8, page=16)) for name in ("cupy", "triton")},
    "residual": ("cupy", RmsNorm(input=Sequences(steps=1, features=4096), batch=64, residual=True)),
}


def needed_bytes(case: Case) -> int:
    op = case.op
    if not isinstance(op, Attention):
        return case.bytes
    return op.batch * op.pairs * op.token_elements * case.precision.operands.itemsize


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES)
    with tempfile.NamedTemporaryFile() as file:
        os.environ["SIMGPU_TRACE"], trace = file.name, Path(file.name)
        chosen, device, missed = parser.parse_args().case or CASES, open_device("cuda"), False
        if not trace.stat().st_size:
            sys.exit("Nothing was traced: run this under the simulator.")
        for name in chosen:
            backend, op = CASES[name]
            case = Case(op, "forward", "bfloat16")
            tile, counters = count(device, trace, backend, case)
            moved = counters["global_sector_bytes"] / needed_bytes(case)
            # Every row reads a norm's weights, which on hardware come from a cache.
            verdict = "" if isinstance(op, RmsNorm) else ": met" if moved <= MOST_TRAFFIC else ": MISSED"
            print(f"{name} {tile}: {moved:.2f} times, local {counters['local_bytes']}{verdict}", flush=True)
            missed |= "MISSED" in verdict
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
