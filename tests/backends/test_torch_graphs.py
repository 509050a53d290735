"""PyTorch's launches as graphs: on a fake of capture, and on a GPU."""

import weakref

import numpy as np
import pytest

from gpubench.backends import Launch, kernel_for
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.timing import Timer
from gpubench.ops import Case
from gpubench.plugin.kernels import function_maker
from tests.shapes import AWKWARD, WORKLOADS, assert_right, cases

torch = pytest.importorskip("torch")

OPS = AWKWARD | WORKLOADS
PRODUCT = Case(AWKWARD["matmul-nn"], "forward")


@pytest.fixture
def fake(monkeypatch):
    from tests.backends.fake_graphs import FakeCuda

    return FakeCuda(monkeypatch)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "fake":
        request.getfixturevalue("fake")
        return request.getfixturevalue("cpu")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.getfixturevalue("gpu")


def mine(function, device, case=PRODUCT):
    return function_maker(function, name="mine")(case, device.info)


def bench_of(kernel, device):
    return Bench(device, kernel, Reference(kernel.case, kernel.recomputes_forward))


def product_of(bench):
    inputs = bench.reference.real.inputs
    return pytest.approx(inputs["x"] @ inputs["w"], abs=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        *("conv-strided", "dense-deep", "matmul-tt", "max-overlap", "softmax-1000"),
        *("attention-window", "attention-decode", "batch-norm", "rms-norm", "rotary"),
        next(name for name, op in OPS.items() if op.name == "embedding"),
    ],
)
def test_a_graph_sees_each_new_set_of_inputs_in_every_pass(device, name):
    for case in cases(OPS[name], "float32"):
        kernel = kernel_for("torch", case, device.info)
        assert assert_right(device, kernel, kernel.default_tile({})).bound.timer.method == "graph"


def test_a_function_s_forward_pass_is_checked_on_the_very_graph_that_is_timed(cpu, fake):
    assert assert_right(cpu, mine(torch.matmul, cpu), {}).hard_data
    assert fake.captures == 1


def test_collecting_reads_whichever_of_a_replay_and_a_direct_launch_came_last(device):
    calls = []

    def counting(x, w):
        calls.append(None)
        return x @ w + len(calls)

    bench = bench_of(mine(counting, device), device)
    bound = bench.bind({})  # a direct launch, and then the capture

    def added():
        bound.timer.launch.collect()
        inputs = bench.reference.real.inputs
        return round(float((bench.outputs()["y"] - inputs["x"] @ inputs["w"]).mean()))

    found = [added()]
    for launch in (bench.launch, bench.launch_directly, bench.launch):
        launch(bound)
        found.append(added())
    assert found == [1, 2, 3, 2]


def test_an_output_that_a_replay_does_not_write_fails_though_it_is_right(cpu, fake):
    def escaping(x, w):
        """As work on another stream does, it runs during the capture and is no part of the graph."""
        return torch.from_numpy(x.numpy() @ w.numpy())

    bench = bench_of(mine(escaping, cpu), cpu)
    bound = bench.bind({})
    for _ in range(2):
        bench.launch(bound)
        bound.timer.launch.collect()
    assert np.isnan(bench.outputs()["y"]).all()
    assert "the stream that it is given" in verify(bench, {}).verdict.failure


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()], ids=["item", "sync"])
def test_a_function_that_waits_is_launched_directly_and_later_captures_work(request, device, wait):
    def waiting(x, w):
        wait(x)
        return x @ w

    assert assert_right(device, mine(waiting, device), {}).bound.timer.method != "graph"
    assert device.info.kind == "cuda" or request.getfixturevalue("fake").is_usable
    assert torch.rand(4, device=device.info.label).sum() > 0
    assert assert_right(device, mine(torch.matmul, device), {}).bound.timer.method == "graph"


def test_a_function_that_spoils_its_last_output_before_it_refuses_a_capture_passes(cpu, fake):
    """As one that keeps graphs of its own does."""
    last = [np.zeros(1)]

    def reusing(x, w):
        last[0].fill(0)
        torch.cuda.synchronize()
        last[0] = x.numpy() @ w.numpy()
        return torch.from_numpy(last[0])

    assert assert_right(cpu, mine(reusing, cpu), {}).exact == "passed"


def test_one_launch_records_a_step_of_many_which_keeps_only_the_outputs_that_are_not_discarded(device):
    made = []

    def product(x, w):
        y = x @ w
        made.append(weakref.ref(y))
        return y

    kernels = [mine(product, device), kernel_for("torch", PRODUCT, device.info)]
    kernels.append(
        kernel_for("cupy", PRODUCT, device.info) if device.info.kind == "cuda" else mine(torch.matmul, device)
    )
    benches = [bench_of(kernel, device) for kernel in kernels]
    launches = [bench.bind(bench.kernel.default_tile({})) for bench in benches]
    first, *others = [bound.timer.launch for bound in launches]

    def step(stream):
        for _ in range(3):
            first(stream)
            first.discard()
        for launch in (first, *others):
            launch(stream)

    made.clear()
    timer = Timer(device, Launch(step, record=others[0].record), False)
    assert timer.method == "graph" and [one() is not None for one in made] == [False, False, False, True]
    for _ in range(2):
        for bench, bound in zip(benches, launches, strict=True):
            bench.switch(bound, bench.loaded)
        timer.replay()
        for bench, launch in zip(benches, (first, *others), strict=True):
            if launch.collect:
                launch.collect()
            assert bench.outputs()["y"] == product_of(bench)


@pytest.mark.parametrize("trains", [False, True])
def test_a_module_is_a_graph_whose_replays_give_its_results(device, tmp_path, trains):
    from gpubench.backends.torch.modules import ModuleKernel

    (tmp_path / "m.py").write_text("import torch\ndef build(): return torch.nn.Linear(8, 4), torch.rand(2, 8)")
    launch, results = ModuleKernel(PRODUCT, device.info).launch_of(f"{tmp_path}/m.py:build", trains)
    launch(device.stream)
    device.synchronize()
    direct, timer = results[0].tolist(), Timer(device, launch, False)
    launch.discard()
    timer.replay()
    device.synchronize()
    assert timer.method == "graph" and np.allclose(results[0].tolist(), direct)
