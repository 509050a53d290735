"""A step on buffers of its own: what is launched, on which memory, and what is checked."""

from functools import partial

import numpy as np
import pytest

from gpubench.backends import Kernel, Launch
from gpubench.measure import step as steps
from gpubench.measure.reference import Reference
from gpubench.measure.standard import standard_for
from gpubench.measure.step import Part, Step, step_bytes
from gpubench.measure.timing import Samples
from gpubench.ops import Case, Dense

DENSE = Dense(batch=4, input={"features": 64}, units=32, bias=False)
WEIGHT_BYTES = 64 * 32 * 4


class Accumulating(Dense):
    def reads(self, pass_):
        return ("x", "w", "y")

    def reference(self, pass_, inputs):
        return {"y": inputs["y"] + super().reference(pass_, inputs)["y"]}


class Spy(Kernel):
    """Computes its reference, and logs the address of each buffer at each launch."""

    def __init__(self, case, device, log, spoil=lambda buffers: None):
        super().__init__(case, device)
        self.log, self.spoil = log, spoil

    def bind(self, tile, buffers):
        def run(stream):
            self.log.append((self.case.pass_, {name: array.ctypes.data for name, array in buffers.items()}))
            inputs = {name: buffers[name].astype(np.float64) for name in self.inputs}
            for name, values in self.case.op.reference(self.case.pass_, inputs).items():
                buffers[name][...] = values
            self.spoil(buffers)

        return Launch(run, discard=lambda: self.log.append(("discard", {})))


def part(cpu, case, log, **more):
    kernel = Spy(case, cpu.info, log, **more)
    return Part(kernel, {}, standard_for(kernel).bounds, partial(Reference, case))


def replayed(cpu, order, log):
    step = Step(cpu, order, flush=False)
    step.poison()
    log.clear()
    step.timer.sample(Samples())
    return [failure for _, failure in step.failures()]


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(steps, "last_level_cache_bytes", lambda: WEIGHT_BYTES)


def test_a_repeated_layers_weights_take_turns_and_its_activations_stay(cpu):
    log = []
    forward, gradient = (part(cpu, Case(DENSE, name), log) for name in ("forward", "gradient"))
    order = [forward] * 100 + [gradient] * 100
    assert replayed(cpu, order, log) == [None, None]
    assert [name for name, _ in log if name != "discard"] == ["forward"] * 100 + ["gradient"] * 100
    assert [name for name, _ in log].count("discard") == 198 and log[-1][0] == "gradient"
    launches = [addresses for name, addresses in log if name == "forward"]
    weights = [one["w"] for one in launches]
    assert all(len(set(weights[at : at + 4])) == 4 for at in range(97))
    assert len({one["w"] for _, one in log if one}) == 4 and len({one["x"] for one in launches}) == 1
    assert step_bytes(order, cpu) == 4 * WEIGHT_BYTES + 2 * 4 * 4 * (64 + 32)


def test_what_is_updated_in_place_is_checked_after_one_update(cpu):
    log, case = [], Case(Accumulating(**DENSE.describe()), "forward")
    assert replayed(cpu, [part(cpu, case, log)] * 5, log) == [None]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda buffers: buffers["y"].__imul__(1.001), "elements of y"),
        (lambda buffers: buffers["x"].__imul__(2), "changed its input x"),
    ],
)
def test_every_case_is_checked_after_the_replay(cpu, spoil, said):
    log = []
    faulty, right = part(cpu, Case(DENSE, "forward"), log, spoil=spoil), part(cpu, Case(DENSE, "gradient"), log)
    first, second = replayed(cpu, [faulty, faulty, right], log)
    assert said in first and second is None
