"""Compiles every program of both GPU backends, and fails if any compiler came from outside this environment."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpubench.backends import kernel_for, load_backend
from gpubench.backends.cuda.program import CudaKernel
from gpubench.devices import DeviceInfo
from gpubench.devices.toolchain import toolchain
from gpubench.files import PACKAGE
from gpubench.suite import Selection, expand, load_suite

LIMITS: dict[str, Any] = {"shared_bytes_per_unit": 167936, "shared_bytes_per_block": 166912, "threads_per_unit": 2048}
DEVICE = DeviceInfo(kind="cuda", name="any", architecture="sm_80", units=108, **LIMITS)


def main() -> int:
    entries = expand(load_suite("smoke"), Selection(dtypes=["float32", "float16"])) + expand(load_suite("sparse-dnn"))
    entries += [entry for name in ("gpt2", "resnet50-full") for entry in expand(load_suite(name))]
    entries += expand(load_suite("llama3-8b-decode"), Selection(batches=[1]))
    entries += expand(load_suite("mobilenetv2"), Selection(batches=[1]))
    entries += expand(load_suite("cache_write steps=1 features=256 heads=4 page=16"))
    compiled = set()
    for backend in ("cupy", "numba"):
        compiler = import_module(f"gpubench.backends.{backend}.compiler")
        for entry in (entry for entry in entries if entry.case.op.name in load_backend(backend)):
            kernel = kernel_for(backend, entry.case, DEVICE)
            assert isinstance(kernel, CudaKernel)
            for call in (
                [] if kernel.unsupported() else [*kernel.calls(kernel.default_tile({})), *kernel.untimed_calls()]
            ):
                if (backend, call.program.source) not in compiled:
                    compiler.compile_program(call.program, DEVICE.sm)
                    compiled.add((backend, call.program.source))
    sources = {("cupy", path.stem) for path in (PACKAGE / "backends" / "cupy").glob("*.cu")}
    sources -= {("cupy", "ceilings"), ("cupy", "probes")}  # which no layer's kernel launches
    sources |= {
        ("numba", path.stem)
        for path in (PACKAGE / "backends" / "numba").glob("*.py")
        if "def build" in path.read_text()
    }
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnv" in line}
    foreign = sorted(path for path in loaded if not path.startswith(sys.prefix))
    print(f"{len(compiled)} programs compiled with NumPy {np.__version__} and {toolchain()}")
    for problem, names in (("not compiled", sorted(sources - compiled)), ("from outside the environment", foreign)):
        if names:
            print(f"{problem}: {names}")
    return int(bool(sources - compiled or foreign))


if __name__ == "__main__":
    raise SystemExit(main())
