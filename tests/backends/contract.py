"""What each GPU backend must run. It is stated apart from the kernels, so that none can decline its way to green."""

import pytest

from gpubench.backends import kernel_for, load_backend
from gpubench.backends.grouped import has_small_groups
from gpubench.backends.sparse import sparse_form

LEAST_SM = {"tf32": 80, "float16": 80, "bfloat16": 80, "float8_e4m3": 89, "float8_e5m2": 89}
RECURRING = ("lstm", "gru", "rnn", "ctc")
# A block with this much shared memory has room for any head that the tests use.
ROOMY_BYTES, SMALL_HEAD = 160_000, 128


def excuse(backend, case, device):
    """Why the backend need not run the case, or None if it must."""
    op, dtype = case.op, case.dtype
    is_sparse = op.name in ("dense", "matmul") and (op.density is not None or sparse_form(case) != "product")
    excuses = {
        f"{dtype} needs a later GPU": device.sm < LEAST_SM.get(dtype, 0),
        "a large head needs more shared memory": op.name == "attention"
        and op.head_size > SMALL_HEAD
        and device.shared_bytes_per_block < ROOMY_BYTES,
        "only triton has moe, from sm_80": op.name == "moe" and (backend != "triton" or device.sm < 80),
        "fp8 weights need a later GPU": op.name == "moe" and op.quantises_activations and device.sm < 89,
    } | {
        "numba": {
            "numba has only float32, and no attention": dtype != "float32" or op.name == "attention",
            "numba has nothing that only inference engines run": op.name == "cache_write" or bool(op.extras),
        },
        "cupy": {
            "cupy's recurrent and sparse kernels have only float32": dtype != "float32"
            and (op.name in RECURRING or is_sparse),
            "cupy has only plain attention": op.name == "attention" and bool(op.extras),
        },
        "triton": {
            "triton has no float32, depthwise or sparse kernel": (dtype == "float32" and op.name != "moe")
            or is_sparse
            or (op.name == "conv" and has_small_groups(op))
        },
    }[backend]
    return next((reason for reason, holds in excuses.items() if holds), None)


def required_kernel(backend, case, device):
    """The backend's kernel for the case. The test fails if it declines, unless it has an excuse."""
    reason = excuse(backend, case, device)
    if reason and case.op.name not in load_backend(backend):
        pytest.skip(reason)
    kernel = kernel_for(backend, case, device)
    if declined := kernel.unsupported():
        assert reason, f"{backend} must run this case, but says: {declined}"
        pytest.skip(reason)
    return kernel
