"""Times the sequence and sparse kernels beside PyTorch's and SciPy's, interleaved, and holds them to the targets."""

import argparse

from msgspec import structs

from benchmarks.peer import STOPPING, interleaved_ms, open_beside_pytorch, tuned
from gpubench.backends import Launch, kernel_for
from gpubench.backends.sparse import sparse_form
from gpubench.devices import Device
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.stopping import WARM_UP_S
from gpubench.measure.timing import Timer, measure
from gpubench.ops import Dense, Matmul
from gpubench.results.roofline import VENDOR

LAYERS = {"char-lstm": ["lstm1", "lstm2"], "padded-tagger": ["lstm"], "gru-ctc": ["gru1", "gru2", "ctc"]}
SPARSE = ["fc1", "sparse-dense"]


def against_pytorch(device: Device, suite: str) -> list[float]:
    totals: dict[str, dict[str, float]] = {}
    for case, results in tuned(suite, device, layers=LAYERS[suite], backends=[VENDOR]):
        if results[0].variant_of is None:
            # PyTorch's coefficient pass of a recurrent layer is its whole backward pass.
            counted = [r for r in results if not ("joint" in r.flags and case.pass_ == "gradient")]
            layer = totals.setdefault(results[0].layer, {})
            for backend, ms in interleaved_ms(device, case, counted).items():
                layer[backend] = layer.get(backend, 0) + ms
    speeds = []
    for name, times in totals.items():
        theirs = times.pop(VENDOR)
        for backend, ms in times.items():
            speeds.append(theirs / ms)
            print(f"{suite} {name}, all passes: {backend} {ms:.2f} ms, PyTorch {theirs:.2f} ms, {theirs / ms:.2f}x")
    return speeds


def against_scipy(device: Device) -> list[float]:
    """SciPy has one thread, so ours is timed on one too. SciPy does not add the bias, rectify or transpose."""
    speeds = []
    for case, (result,) in tuned("sparse-dnn", device, layers=SPARSE, backends=["cpu"]):
        if sparse_form(case) != "gather":
            continue
        op, reference = case.op, Reference(case)
        assert isinstance(op, Dense | Matmul)
        csr, w = (
            (op.sparse(), reference.real.inputs["w"].T.copy())
            if isinstance(op, Dense)
            else (op.sparse["x"], reference.real.inputs["w"])
        )
        assert csr is not None
        x = csr.matrix(reference.real.inputs)
        kernels = [kernel_for("cpu", case, info) for info in (device.info, structs.replace(device.info, units=1))]
        bound = [Bench(device, kernel, reference).bind(result.tile or {}) for kernel in kernels]
        scipy = Timer(device, Launch(lambda stream, x=x, w=w: x @ w), flush=False)  # type: ignore[misc]
        ms, single_ms, theirs = (
            one.median_ms for one in measure([*(b.timer for b in bound), scipy], STOPPING, WARM_UP_S)
        )
        speeds.append(theirs / ms)
        print(
            f"{result.layer}: {ms:.3f} ms, SciPy {theirs:.3f}, {speeds[-1]:.2f}x; one thread {theirs / single_ms:.2f}x"
        )
    return speeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = open_beside_pytorch(parser.parse_args().device)
    print(f"{device.info.name}, {device.info.architecture}; median times")
    slowest = min(speed for suite in LAYERS for speed in against_pytorch(device, suite))
    if device.info.kind != "cpu":
        return 0
    sparse = min(against_scipy(device))
    print(f"slowest against PyTorch: {slowest:.2f} (target 0.8)\nslowest against SciPy: {sparse:.2f} (target 1.0)")
    return int(slowest < 0.8 or sparse < 1)


if __name__ == "__main__":
    raise SystemExit(main())
