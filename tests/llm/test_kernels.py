"""Every layer of every bundled model has a kernel on the cards that it is meant for."""

import pytest

from gpubench.backends import kernel_for, load_backend
from gpubench.devices import DeviceInfo
from gpubench.llm.question import Question, suite_for
from gpubench.llm.shapes import bundled_models
from gpubench.suite import expand

pytest.importorskip("cupy")
pytest.importorskip("triton")

_SHARED_BYTES = {80: 166_912, 90: 232_448}


def runs(backend, case, device):
    if case.op.name not in load_backend(backend):
        return False
    kernel = kernel_for(backend, case, device)
    return not (kernel.unsupported() or kernel.impossible(kernel.default_tile({})))


@pytest.mark.parametrize(("sm", "weights"), [(90, None), (80, "int4")])
@pytest.mark.parametrize("model", bundled_models())
def test_each_layer_has_one(model, sm, weights):
    hardware = {"units": 108, "shared_bytes_per_block": _SHARED_BYTES[sm], "memory_bytes": 2**41}
    device = DeviceInfo(kind="cuda", name="any", architecture=f"sm_{sm}", **hardware)
    question = Question(model, batches=[1, 64], weights=weights)
    entries = expand(suite_for(question, question.shapes(), device))
    assert entries
    assert [one.layer for one in entries if not any(runs(name, one.case, device) for name in ("cupy", "triton"))] == []
