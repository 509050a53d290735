"""PyTorch functions as kernels, and ops made from a formula."""

import json
from pathlib import Path

import numpy as np
import pytest

from gpubench import plugin
from gpubench.backends import kernel_for
from gpubench.backends.registry import PLUGIN_KERNELS
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.ops import OPS, Case, Vector
from gpubench.plugin.kernels import function_maker
from tests.conftest import ROOT, some
from tests.shapes import AWKWARD, WORKLOADS, cases, image

torch = pytest.importorskip("torch")
functional = torch.nn.functional


@pytest.fixture(autouse=True)
def registries():
    kept = [(registry, dict(registry)) for registry in (OPS, PLUGIN_KERNELS)]
    yield
    for registry, contents in kept:
        registry.clear()
        registry.update(contents)


def failures(cpu, op, function, dtype="float32"):
    kernels = [function_maker(function, name="mine")(case, cpu.info) for case in cases(op, dtype)]
    return [verify(Bench(cpu, one, Reference(one.case, whole_layer=True)), {}).verdict.failure for one in kernels]


def conv(x, w, b, op):
    return functional.conv2d(x, w, b, op.stride, op.padding[0][0], op.dilation, op.groups).relu()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        (AWKWARD["conv-strided"], conv),
        (AWKWARD["dense-deep"], lambda input, weight, bias: functional.linear(input, weight, bias).clamp(min=0)),
        (AWKWARD["matmul-nn"], torch.matmul),
        (AWKWARD["matmul-tt"], lambda a, b: a.mT @ b.mT),
        (AWKWARD["max-overlap"], lambda x, kernel, stride: functional.max_pool2d(x, kernel, stride, 1, ceil_mode=True)),
        (
            WORKLOADS["softmax-1000"],
            lambda x, labels: functional.cross_entropy(x.float(), labels.long(), reduction="none"),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_right_function_passes_in_every_pass(cpu, op, function, dtype):
    assert set(failures(cpu, op, function, dtype)) == {None}


def test_a_wrong_backward_is_caught_where_the_forward_passes(cpu):
    forward, coefficient, gradient = failures(
        cpu, AWKWARD["dense-deep"], lambda x, w, b: functional.linear(2 * x - x.detach(), w, b).relu()
    )
    assert forward is None and coefficient is None and "elements of dx" in gradient


class RmsNorm(plugin.TorchOp):
    name = "rms"
    eps: float = 1e-5

    def shapes(self):
        return {"x": self.shape, "w": self.shape[-1:], "y": self.shape}

    def forward(self, x, w):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * w


class BatchNorm(plugin.TorchOp):
    name = "norm"

    def shapes(self):
        return {"x": self.shape, "w": self.shape[1], "b": self.shape[1], "y": self.shape}

    def forward(self, x, w, b):
        return functional.batch_norm(x, None, None, w, b, training=True)


class Attention(plugin.TorchOp):
    name = "attend"

    def shapes(self):
        return dict.fromkeys("qkvy", (self.batch, 2, 40, 16))

    def forward(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Exp(plugin.TorchOp):
    name = "exp"

    def shapes(self):
        return {"x": self.shape, "y": self.shape}

    def forward(self, x):
        return x.exp()


# As many features as rows, so that a weight could be mistaken for a batch.
SQUARE = {"input": Vector(features=768), "batch": 768}


@pytest.mark.parametrize("dtype", ["float32", some(False, "float16"), "bfloat16"])
@pytest.mark.parametrize(
    "op",
    [RmsNorm(**SQUARE), BatchNorm(input=image(6, 9, 9), batch=16), Attention(**SQUARE | {"batch": 2}), Exp(**SQUARE)],
)
def test_a_formula_is_its_own_baseline_and_passes_the_default_bounds(cpu, op, dtype):
    plugin.op(type(op))
    for case in cases(op, dtype):
        bench = Bench(cpu, kernel_for("torch", case, cpu.info), Reference(case, whole_layer=True))
        assert verify(bench, {}).verdict.failure is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * w,
        lambda x, w: x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 767 + 1e-5) * w,
        lambda x, w: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5) * w,
        lambda x, w: x * torch.rsqrt(x.half().square().float().mean(-1, keepdim=True) + 1e-5).half() * w,
    ],
    ids=["no eps", "one term short", "eps outside the root", "float16 inside"],
)
def test_the_default_bounds_catch_ordinary_bugs(cpu, function):
    assert all(failures(cpu, RmsNorm(**SQUARE), function))


class Scaled(plugin.Op):
    """Its gradient reads its output and its saved state together."""

    name = "scaled"
    input: Vector

    @property
    def output(self):
        return self.input

    def tensors(self):
        rows = plugin.Tensor((self.batch, self.input.features))
        saved = plugin.Tensor((self.batch, 1), internal=True)
        return dict.fromkeys(("x", "y", "dy", "dx"), rows) | {"w": plugin.Tensor(rows.shape[1:]), "peak": saved}

    def reads(self, pass_):
        return ("x", "w") if pass_ == "forward" else ("y", "peak", "dy")

    def writes(self, pass_):
        return ("y", "peak") if pass_ == "forward" else ("dx",)

    def flops(self, pass_):
        return 1

    def terms(self, pass_):
        return 1

    def reference(self, pass_, inputs):
        if pass_ == "forward":
            return {"y": inputs["x"] * inputs["w"], "peak": inputs["x"].max(1, keepdims=True)}
        return {"dx": inputs["y"] * inputs["peak"] * inputs["dy"]}


def test_a_backward_pass_gets_the_true_output_with_the_saved_state_and_a_weight_is_not_sliced(monkeypatch):
    monkeypatch.setattr("gpubench.measure.evaluation._CHUNK", 1)
    inputs = Reference(Case(Scaled(input=Vector(features=5), batch=5), "gradient")).real.inputs
    np.testing.assert_allclose(inputs["y"], inputs["x"] * inputs["w"], rtol=1e-6)
    assert inputs["y"].min() < 0 and (inputs["peak"][:, 0] == inputs["x"].max(1)).all()


def test_a_function_joins_the_run_unasked_and_stands_beside_both_other_kernels(cli):
    options = "--layer", "dense", "--device", "cpu", "--no-tune", "--out", "r.json"
    shown = cli("run", "smoke", "--plugin", ROOT / "examples/torch_dense.py", *options).stdout
    row = next(line for line in shown[shown.index("side by side") :].splitlines() if "torch/by_einsum" in line)
    assert (
        "9 ok." in shown
        and row.replace("?", "").count("x ") == 2
        and any(word in row for word in ("than cpu", "as cpu", "noisy"))
    )


def test_a_function_without_autograd_runs_forward_only(cli):
    Path("p.py").write_text(
        "import torch\nfrom gpubench import plugin\n"
        "plugin.torch_kernel('dense', name='mine')(lambda x, w, b: torch.addmm(b, x, w.T).detach())\n"
    )
    options = "--layer", "dense", "--device", "cpu", "--plugin", "p.py", "--kernel", "mine", "--format", "json"
    rows = json.loads(cli("verify", "smoke", *options).stdout)
    assert [row["status"] for row in rows] == ["ok", "skipped", "skipped"] and "no autograd" in rows[1]["reason"]


def test_a_product_that_says_that_it_is_not_exact_is_not_held_to_integers(cpu):
    @plugin.op
    class Squashed(plugin.TorchOp):
        name = "squashed"
        is_product = True
        is_exact = False

        def shapes(self):
            return {"x": self.shape, "w": (self.shape[-1],) * 2, "y": self.shape}

        def forward(self, x, w):
            return (x @ w).tanh()

    assert failures(cpu, Squashed(batch=4, input=Vector(features=64)), lambda x, w: (x @ w).tanh()) == [None, None]
    with pytest.warns(UserWarning, match="shadows"), pytest.raises(ValueError, match=r"is_exact .* with no type"):
        plugin.op(type("Typed", (Squashed,), {"__annotations__": {"is_exact": bool}, "is_exact": False}))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # its kernel is bound on zeros
def test_the_reference_pages_recipes_each_take_effect(cpu):
    @plugin.op
    class Recipes(plugin.NumpyOp):
        name = "recipes"
        updates = ("total",)

        def shapes(self):
            rows, x = plugin.Indices((self.batch,), below=50), plugin.Tensor(self.shape, "matrix", limit=8)
            return {"x": x, "rows": rows, "table": (50, self.shape[-1]), "total": self.shape}

        def realistic(self, name, noise):
            return np.abs(noise) + 1 if name == "table" else noise

        def read_share(self, pass_, name):
            return self.batch / 50 if name == "table" else None

        def hard_data(self, pass_, precision):
            return [plugin.HardData("huge x", lambda inputs: {"x": inputs["x"] * 1e4})]

        def forward(self, x, rows, table, total):
            total += x * np.log(table[rows])

    def failure(most):
        @plugin.kernel("recipes", backend="cpu", name=f"up_to_{most:.0f}")
        def clipping(case, tile, buffers):
            x, rows, table, total = (buffers[name] for name in ("x", "rows", "table", "total"))
            return lambda stream: np.add(total, x.clip(-most, most) * np.log(table[rows]), out=total)

        return verify(
            Bench(cpu, kernel_for("cpu", case, cpu.info, f"up_to_{most:.0f}"), Reference(case)), {}
        ).verdict.failure

    case = Case(Recipes(batch=10, input=Vector(features=16)), "forward")
    assert case.bytes == 4 * (4 * 10 * 16 + 10)
    assert failure(1e9) is None and failure(100).startswith("on huge x") and failure(4).startswith("on seeded data")
