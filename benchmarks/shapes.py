"""Times gpubench's tuned kernels beside PyTorch's on shapes unlike AlexNet's, and holds them to the targets.

On a CPU those are depthwise layers, batch 1 and decoding. On a GPU they are Triton's large products and attention.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.peer import BRIEF, interleaved_ms, open_beside_pytorch, tuned
from gpubench.devices import Device
from gpubench.results.roofline import VENDOR

CPU_SUITES = [(name, batch) for name in ("mobilenetv2", "resnet50") for batch in (1, 32)]
CPU_SUITES += [("bert-base", 0), ("decoder-7b-decode", 0)]
CPU_SUITES += [(str(Path(__file__).with_name("odd_shapes.toml")), batch) for batch in (1, 8)]
LEAST_MEAN, LEAST_CASE = 1.0, 0.6
GPU_LAYERS = {
    "matmul m=4096,8192 n=8192 k=8192 transpose_b=true": 0.9,
    "attention steps=2048,8192 features=4096 heads=32 kv_heads=8 causal=true batch=4": 0.7,
}


def speeds(device: Device, suite: str, own: str, **options: Any) -> Iterator[tuple[str, float]]:
    """Each distinct case's name, and PyTorch's time over ours."""
    for case, results in dict(tuned(suite, device, backends=[own, VENDOR], **options)).items():
        times = interleaved_ms(device, case, results, BRIEF)
        yield f"{results[0].layer} {case.pass_}", times[VENDOR] / times[own]


def on_a_cpu(device: Device, budget_s: float | None) -> bool:
    every: list[float] = []
    for suite, batch in CPU_SUITES:
        found = dict(speeds(device, suite, "cpu", batches=[batch] if batch else [], budget=budget_s))
        worst, mean = min(found, key=found.__getitem__), statistics.geometric_mean(found.values())
        name = Path(suite).stem + (f" at batch {batch}" if batch else "")
        print(f"{name}: {len(found)} cases, geometric mean {mean:.2f}, least {found[worst]:.2f} ({worst})", flush=True)
        every += found.values()
    mean = statistics.geometric_mean(every)
    print(f"all: geometric mean {mean:.2f} (target {LEAST_MEAN}), least {min(every):.2f} (target {LEAST_CASE})")
    return mean >= LEAST_MEAN and min(every) >= LEAST_CASE


def on_a_gpu(device: Device, budget_s: float | None) -> bool:
    if device.info.sm < 90:
        print("The triton backend's targets are for Hopper and later.")
        return True
    met = []
    for layer, least in GPU_LAYERS.items():
        for name, speed in speeds(device, layer, "triton", dtypes=["bfloat16"], budget=budget_s):
            print(f"{name}: {speed:.2f} (target {least})", flush=True)
            met.append(speed >= least)
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--budget", type=float, help="seconds of tuning for each suite")
    arguments, _ = parser.parse_known_args()  # make bench gives both of its benchmarks the same
    device = open_beside_pytorch(arguments.device)
    return int(not (on_a_cpu if device.info.kind == "cpu" else on_a_gpu)(device, arguments.budget))


if __name__ == "__main__":
    raise SystemExit(main())
