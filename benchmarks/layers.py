"""Times attention, norms and activations beside PyTorch's, interleaved, and holds them to the targets."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.peer import interleaved_ms, open_beside_pytorch, tuned
from gpubench.measure.ceilings import measure_ceilings
from gpubench.results.roofline import VENDOR

SUITE = Path(__file__).with_suffix(".toml")
# Over PyTorch on a CPU. On a GPU, attention over PyTorch's fused kernel in float16, and the rest over copy bandwidth.
LEAST = {"cpu": 1.0, "cuda": 0.8}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--layer", action="append", default=[])
    arguments = parser.parse_args()
    device, speeds = open_beside_pytorch(arguments.device), []
    is_gpu, own = device.info.kind == "cuda", "cupy" if device.info.kind == "cuda" else "cpu"
    copy_gb_s = measure_ceilings(device, ["copy"])["copy"]
    with tempfile.TemporaryDirectory() as folder:
        suite = Path(folder, SUITE.name)
        suite.write_text('dtype = "float16"\n' * is_gpu + SUITE.read_text())
        for case, results in tuned(str(suite), device, layers=arguments.layer, backends=[own, VENDOR]):
            times = interleaved_ms(device, case, results)
            by_bandwidth = is_gpu and not case.op.is_product
            speeds.append((case.bytes / copy_gb_s / 1e6 if by_bandwidth else times[VENDOR]) / times[own])
            peer = "copy bandwidth" if by_bandwidth else "PyTorch"
            figures = f"{times[own]:.3f} ms, PyTorch {times[VENDOR]:.3f}; {speeds[-1]:.2f}x {peer}"
            print(f"{results[0].layer} {case.pass_}: {figures}", flush=True)
    print(f"slowest: {min(speeds):.2f} (target {LEAST[device.info.kind]})")
    return int(min(speeds) < LEAST[device.info.kind])


if __name__ == "__main__":
    raise SystemExit(main())
