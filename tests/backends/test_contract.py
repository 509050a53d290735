"""No GPU backend declines a case that it must run. It needs no GPU, so it covers every generation."""

import pytest

from gpubench.backends import kernel_for, registry
from gpubench.backends.backend import Backend
from gpubench.devices import DeviceInfo
from gpubench.errors import MachineError
from gpubench.ops import PLAIN_DTYPES
from tests.backends.contract import excuse
from tests.shapes import AWKWARD, WORKLOADS, cases

SHARED_BYTES = {75: 65_536, 80: 166_912, 89: 101_376, 90: 232_448}


@pytest.mark.parametrize("sm", SHARED_BYTES)
@pytest.mark.parametrize(("backend", "library"), [("cupy", "cupy"), ("numba", "numba_cuda"), ("triton", "triton")])
def test_a_backend_declines_only_what_it_is_excused(backend, library, sm):
    pytest.importorskip(library)
    shared = {"shared_bytes_per_block": SHARED_BYTES[sm], "shared_bytes_per_unit": SHARED_BYTES[sm] + 1024}
    device = DeviceInfo(kind="cuda", name="any", architecture=f"sm_{sm}", units=8, threads_per_unit=1024, **shared)
    has_it = ("conv", "dense", "matmul", "attention", "cache_write", "moe") if backend == "triton" else None
    ops = [op for op in (AWKWARD | WORKLOADS).values() if op.name in (has_it or [op.name])]
    required = [
        case for op in ops for dtype in PLAIN_DTYPES for case in cases(op, dtype) if not excuse(backend, case, device)
    ]
    assert len(required) > 20 or (backend, sm) == ("triton", 75)
    assert not {case: reason for case in required if (reason := kernel_for(backend, case, device).unsupported())}


def test_a_second_baseline_is_refused_by_name(monkeypatch):
    known = {"another": Backend(("cpu",), is_baseline=True)} | registry.backends()
    monkeypatch.setattr(registry, "backends", lambda: known)
    with pytest.raises(MachineError, match="another and torch"):
        registry.baseline_backend()
