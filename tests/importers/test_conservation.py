"""Whatever a PyTorch module computes is in a layer, or is left out with its true size, or is called unknown."""

import math
from pathlib import Path

import pytest

from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.importers.saving import as_suite
from gpubench.ops import Case, Dense, Matmul
from gpubench.suite import expand

torch = pytest.importorskip("torch")
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402
from torch.nn.attention.flex_attention import flex_attention  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode, flop_registry  # noqa: E402

from gpubench.backends.torch.modules import ModuleKernel  # noqa: E402
from tests.importers.models import Does, give  # noqa: E402

nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("workdir")
SOURCE = "model.py:build"


def imported(build):
    give(build)
    found = read_source(Path(SOURCE))
    return as_suite(found, Path(SOURCE))[0], " ".join(found.notes)


def read(module, *inputs):
    return imported(lambda: (module, inputs))[0]


def in_layers(suite):
    return sum(entry.weight * entry.case.flops for entry in expand(suite) if entry.case.op.is_product)


def left_out(suite):
    return sum(one.flops for one in suite.omissions if one.products)


def mlp():
    return nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x, w)
        return x @ w.T

    @staticmethod
    def backward(context, dy):
        x, w = context.saved_tensors
        return dy @ w @ w.T @ w, dy.T @ x


def without_gradients(m, x):
    with torch.no_grad():
        x = m.a(x)
    return m.b(x)


def written_into_a_slice(m, x):
    room = torch.zeros(7, 8)
    room[:5] = m.a(x)
    return m.b(room)


STEPS = {
    "lora": lambda m, x: m.b(m.frozen(x) + m.a(x)),
    "frozen_middle": lambda m, x: m.b(m.frozen(m.a(x))),
    "no_grad": without_gradients,
    "detach": lambda m, x: m.b(m.a(x).detach()),
    "unused": lambda m, x: (m.a(x), m.b(x))[1],
    "checkpoint": lambda m, x: checkpoint(m.b, checkpoint(m.a, x, use_reentrant=False), use_reentrant=False),
    "reentrant": lambda m, x: checkpoint(lambda h: h + m.b(h), m.a(x), use_reentrant=True),
    "own_backward": lambda m, x: OwnBackward.apply(m.a(x), m.b[0].weight),
    "slice": written_into_a_slice,
    "no_input": lambda m, x: x + m.a(m.b[0].weight).sum(0),
    "merged_weights": lambda m, x: functional.linear(x, m.b[2].weight @ m.b[0].weight),
    "penalty": lambda m, x: torch.autograd.grad(m.b(h := m.a(x)).sum(), h, create_graph=True)[0].square(),
    "einsum": lambda m, x: torch.einsum("ij,kj->ik", m.a(x), x),
    "conv3d": lambda m, x: m.cube(m.a(x).view(1, 1, 5, 4, 2)),
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_has_the_flops_that_pytorch_counts(name, needs_gradient):
    module = Does(STEPS[name], a=mlp(), b=mlp(), frozen=mlp().requires_grad_(False), cube=nn.Conv3d(1, 3, 2))
    x = torch.rand(5, 8, requires_grad=needs_gradient)
    suite = read(module, x)
    assert all(one.grad is None for one in module.parameters()) and not module.frozen[0].weight.requires_grad
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # whose hooks do not allow autograd.grad
        module(x).sum().backward()
    assert in_layers(suite) + left_out(suite) == counter.get_total_flops()
    assert (left_out(suite) > 0) == (name == "conv3d")


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, 2, groups=2), (2, 4, 5)),
        (lambda: nn.LSTM(4, 6, 2, bidirectional=True), (5, 2, 4)),
        (lambda: nn.GRU(4, 6), (5, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        (lambda: Does(lambda m, x: x @ m.w, w=nn.Parameter(torch.rand(4))), (3, 4)),
    ],
)
def test_layers_whose_input_needs_a_gradient_run_all_their_passes(make, shape):
    suite = read(make(), torch.rand(shape, requires_grad=True))
    assert all(set(layer.passes) == set(layer.op.passes) for layer in suite.layers) and not left_out(suite)


def test_attention_that_a_checkpoint_runs_again_keeps_its_mask():
    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    module = Does(lambda m, x: checkpoint(attend, x, use_reentrant=False))
    suite = read(module, torch.rand(2, 2, 16, 8, requires_grad=True))
    assert [(one.op.causal, one.passes) for one in suite.layers] == [
        (True, ("forward", "gradient")),
        (True, ("forward",)),
    ]


def test_a_layer_whose_flops_are_not_those_that_pytorch_counts_is_an_error_that_names_it(monkeypatch):
    monkeypatch.setattr(Dense, "flops", lambda op, pass_: 1000)
    with pytest.raises(InputError, match=r"linear in '0' was read as dense with 1,000 FLOPs forward.* counts 1,920"):
        read(mlp(), torch.rand(5, 8))


@torch.library.custom_op("gpubench_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("hidden", "what"),
    [
        (opaque, "gpubench_test::opaque"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "code outside PyTorch"),
        (torch.empty_like, "a kernel that is no PyTorch operator"),
        (torch.linalg.inv, "linalg_inv_ex"),
        (lambda x: torch.eye(8).to_sparse() @ x, "(sparse)"),
    ],
)
def test_work_that_cannot_be_seen_is_called_unknown(hidden, what):
    lacking = read(Does(lambda m, x: m.a(hidden(x)), a=mlp()).eval(), torch.eye(8)).left_out
    assert what in lacking.unknown[0] and lacking.products and "%" not in str(lacking)


def test_a_custom_operator_has_the_size_of_the_formula_that_was_registered_for_it(monkeypatch):
    monkeypatch.setitem(flop_registry, torch.ops.gpubench_test.opaque, lambda *_, **__: 777)
    suite = read(Does(lambda m, x: m.a(opaque(x)), a=mlp()).eval(), torch.eye(8))
    assert left_out(suite) == 777 and suite.left_out.is_weighed


def test_unusual_products_have_their_true_sizes_as_layers_or_left_out():
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.zeros(32, 64, dtype=torch.int32), 1)
    ends = torch.tensor([1, 4], dtype=torch.int32)

    def run(m, x):
        h = m.a(x).view(1, 2, 4, 32)
        functional.scaled_dot_product_attention(h, h, h[..., :8], is_causal=True)
        torch._grouped_mm(x, torch.rand(2, 64, 16), offs=ends)
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, torch.rand(2, 32, 2))

    suite = read(Does(run, a=nn.Linear(64, 64)).eval(), torch.rand(4, 64))
    _, attention, quantised = (layer.op for layer in suite.layers)
    assert [one.flops for one in suite.omissions if one.products] == [2 * 4 * 64 * 16]
    assert [op.flops("forward") for op in (attention, quantised)] == [2 * 2 * 10 * (32 + 8), 2 * 4 * 64 * 32]
    assert (attention.value_size, quantised.weights, quantised.group) == (8, "int4", 32)


def test_parameters_are_counted_by_their_memory_and_shared_weights_are_held_once():
    first, turned = nn.Linear(6, 4, bias=False), nn.Linear(4, 6, bias=False)
    turned.weight = nn.Parameter(first.weight.data.T)
    parts = {"first": first, "turned": turned, "idle": nn.Linear(2, 2), "norm": nn.LayerNorm(4, 1e-5, False)}
    suite = read(Does(lambda m, x: m.norm(m.first(m.turned(m.first(x)))), **parts).eval(), torch.rand(3, 6))
    assert suite.parameters == 24 + 6
    assert [layer.tied for layer in suite.layers if layer.op.name == "dense"] == [False, True, True]


def back(queries=12, keys=12):
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


# The queries and which keys they see; then the layer's keys, causal and window, and whether those are exact.
MASKS = {
    "filled_part": (1, lambda: torch.arange(12)[None] < 10, (10, False, None, True)),
    "two_sided": (12, lambda: back().abs() < 3, (None, False, 3, True)),
    "window_after_a_cache": (4, lambda: (back(4) >= 0) & (back(4) < 5), (12, True, 5, True)),
    "a_local_head": (12, lambda: torch.stack([(back() >= 0) & (back() < 2), back() >= 0]), (None, True, None, False)),
    "padding": (12, lambda: torch.arange(12) < torch.tensor([5, 9]).view(2, 1, 1, 1), (9, False, None, False)),
    "only_the_future": (12, lambda: back() <= 0, (None, False, None, False)),
}
SPELLINGS = {
    "fused": lambda q, k, seen: functional.scaled_dot_product_attention(q, k, k, seen),
    "added": lambda q, k, seen: (q @ k.mT + (1 - seen.float()) * -1e4).softmax(-1) @ k,
    "filled": lambda q, k, seen: (q @ k.mT).masked_fill_(~seen, -math.inf).softmax(-1) @ k,
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_read_whole_however_it_is_applied(name, spelling, device):
    queries, seen, wanted = MASKS[name]

    def build():
        with torch.device(device):
            module = Does(lambda m, q, k: SPELLINGS[spelling](q, k, m.seen), seen=seen())
            return module.eval(), (torch.rand(2, 2, queries, 4), torch.rand(2, 2, 12, 4))

    suite, notes = imported(build)
    (op,) = (layer.op for layer in suite.layers)
    assert (op.keys, op.causal, op.window, "tightest" not in notes) == wanted and "not known" not in notes


def test_a_mask_that_the_meta_device_cannot_know_gets_a_note():
    with torch.device("meta"):
        inputs = torch.rand(2, 2, 4, 4), torch.rand(4, 4)
    assert "not known" in imported(lambda: (Does(lambda m, q, mask: SPELLINGS["fused"](q, q, mask)), inputs))[1]


@pytest.mark.parametrize(("bias", "keys"), [(causal_lower_right, 12), (causal_upper_left, None)])
def test_the_causal_bias_classes_are_read(bias, keys):
    module = Does(lambda m, q, k: SPELLINGS["fused"](q, k, bias(4, 12))).eval()
    (layer,) = read(module, torch.rand(2, 2, 4, 8), torch.rand(2, 2, 12, 8)).layers
    assert (layer.op.causal, layer.op.keys) == (True, keys)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("run", "name"),
    [
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.a(x),)), r"torch\.cond"),
        (lambda m, x: flex_attention(x, x, m.a(x)), "flex_attention"),
    ],
)
def test_an_operator_that_takes_functions_is_refused_by_name(run, name, trains):
    with pytest.raises(InputError, match=f"it calls {name}"):
        read(Does(run, a=mlp()).train(trains), torch.rand(1, 2, 4, 8))


def test_every_launch_of_a_module_finds_it_and_its_cache_as_they_were(cpu):
    met = []

    def run(m, x, cache):
        met.append((len(cache["keys"]), int(m.position), float(m.room.sum()), m.calls, m.a[0].weight.requires_grad))
        cache["keys"], m.calls = torch.cat([cache["keys"], x]), m.calls + 1
        m.room[m.position] = x[0]
        m.position += 1
        return checkpoint(m.b, m.norm(m.a(cache["keys"])), use_reentrant=True)

    state = {"position": torch.tensor(2), "room": torch.zeros(9, 8), "calls": 0, "norm": nn.BatchNorm1d(8)}
    module, cache = Does(run, a=mlp().requires_grad_(False), b=mlp(), **state), {"keys": torch.rand(3, 8)}
    before = {name: one.clone() for name, one in module.state_dict().items()}
    read(module, torch.rand(1, 8), cache)
    launch, _ = ModuleKernel(Case(Matmul(m=1, n=1, k=1), "forward"), cpu.info).launch_of(SOURCE, True)
    for _ in range(3):
        launch(cpu.stream)
    assert len(met) > 3 and set(met) == {(3, 2, 0.0, 0, False)}
    assert all(torch.equal(one, before[name]) for name, one in module.state_dict().items())
    assert all(one.grad is None for one in module.parameters())
