"""What a plugin's author is told of a mistake, and what the result says of a plugin's declarations."""

import json
import shutil
from pathlib import Path

import pytest

from gpubench.results import read_run
from gpubench.results.table import read_table
from tests.conftest import ROOT

HEAD = "import numpy as np\nfrom gpubench import plugin\n"
OP = "@plugin.op\nclass Mine(plugin.NumpyOp):\n"
SHAPES = "    def shapes(self): return {'x': self.shape, 'y': self.shape}\n"
FORWARD = "    def forward(self, x): return x\n"
KERNEL = (
    "@plugin.kernel('mine', backend='cpu')\ndef k(case, tile, b): return lambda stream: np.copyto(b['y'], b['x'])\n"
)
NAMED = OP + "    name = 'mine'\n"
MATMUL = "@plugin.kernel('matmul', backend='cpu')\n"


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        (NAMED + "    eps = 1e-5\n" + SHAPES + FORWARD, 2, ["p.py, line 4", "`eps: float = 1e-5`"]),
        (OP + "    name: str = 'mine'\n" + SHAPES + FORWARD, 2, ["p.py, line 3", 'name = "my_op"']),
        (NAMED + FORWARD, 2, ["p.py, line 3", "def shapes(self)"]),
        (NAMED + SHAPES.replace("'x': self.shape", "'x': self.sahpe") + FORWARD, 2, ["p.py, line 6", "sahpe"]),
        (NAMED + SHAPES + FORWARD.replace("x)", "x, w)"), 2, ['lacks "w"']),
        (NAMED + SHAPES + FORWARD.replace("return x", "return x[0]") + KERNEL, 2, ["shape (4,)", "says (2, 4)"]),
        (NAMED + SHAPES + FORWARD + KERNEL.replace("b['x']", "b['in']"), 1, ["p.py, line 9", "only x, y"]),
        (MATMUL + "def k(x, w): return x @ w\n", 2, ["p.py, line 3", "torch_kernel"]),
        (NAMED + SHAPES + FORWARD + KERNEL.replace("return lambda stream: ", ""), 1, ["line 8", "def launch(stream)"]),
        ("def k(:\n", 2, ["p.py, line 3", "SyntaxError"]),
    ],
    ids=range(10),
)
def test_a_mistake_gets_its_line_and_the_right_form(cli, source, code, words):
    Path("p.py").write_text(HEAD + source)
    Path("s.toml").write_text('batch = 2\n[[layer]]\nop = "mine"\ninput = { features = 4 }\n')
    done = cli("verify", "s.toml", "--plugin", "p.py", "--device", "cpu", code=code)
    said = " ".join((done.stdout + done.stderr).split())
    assert all(word in said for word in words), said


def test_constant_inputs_and_an_inexact_algorithm_are_recorded_and_the_first_is_part_of_the_key(cli):
    body = "def mine(case, tile, b):\n    w = {}\n    return lambda stream: np.matmul(b['x'], w.T, out=b['y'])\n"
    runs = []
    for declared, weights in (("", "b['w']"), (", constant='w', inexact=True", "b['w'].copy()")):
        Path("p.py").write_text(HEAD + MATMUL.replace("'cpu'", f"'cpu'{declared}") + body.format(weights))
        options = "--layer", "matmul", "--device", "cpu", "--plugin", "p.py", "--kernel", "mine", "--out", "r.json"
        shown = cli("run", "smoke", *options).stdout
        runs.append(read_run("r.json"))
    plain, declared = (run.cases[0] for run in runs)
    assert (plain.constant, plain.check.inexact, declared.constant, declared.check.inexact) == ([], False, ["w"], True)
    assert "w prepared once" in shown and "inexact algorithm" in shown
    assert plain.kernel == declared.kernel and len(set(read_table(*runs).query("kernel == 'mine'")["job"])) == 2


@pytest.mark.parametrize(("write", "code"), [("= row", 0), ("+= row", 1)])
def test_an_update_in_place_is_checked_from_the_same_start_every_time(cli, write, code):
    Path("p.py").write_text((ROOT / "examples/kv_cache.py").read_text().replace("[slot] = row", f"[slot] {write}"))
    cli("run", ROOT / "examples/kv_cache.toml", "--plugin", "p.py", "--device", "cpu", code=code)


NEW_OP = """
from typing import ClassVar
from gpubench.ops.inputs import Vector
from gpubench.ops.op import Op, Tensor

class Negate(Op):
    name: ClassVar[str] = "negate"
    passes: ClassVar[tuple[str, ...]] = ("forward",)
    input: Vector
    output = property(lambda self: self.input)
    def tensors(self): return dict.fromkeys("xy", Tensor((self.batch, self.input.features)))
    def reads(self, pass_): return ("x",)
    def flops(self, pass_): return 1
    def terms(self, pass_): return 1
    def reference(self, pass_, inputs): return {"y": -inputs["x"]}
"""
NEW_KERNEL = """
import numpy as np
from gpubench.backends import Kernel, Launch

class Negate(Kernel):
    def bind(self, tile, buffers): return Launch(lambda stream: np.negative(buffers["x"], out=buffers["y"]))

KERNELS = {"negate": Negate}
"""


def test_a_new_op_and_a_new_backend_are_new_files_only(cli, workdir):
    package = shutil.copytree(ROOT / "gpubench", workdir / "gpubench")
    (package / "ops/negate.py").write_text(NEW_OP)
    (package / "backends/plain").mkdir()
    description = "from gpubench.backends.backend import Backend\nBACKEND = Backend(('cpu',))\n"
    (package / "backends/plain/__init__.py").write_text(description)
    (package / "backends/plain/negate.py").write_text(NEW_KERNEL)
    Path("s.toml").write_text('batch = 2\n[[layer]]\nop = "negate"\ninput = { features = 4 }\n')
    options = "--backend", "plain", "--backend", "cpu", "--format", "json"
    rows = json.loads(cli("verify", "s.toml", *options, PYTHONPATH=str(workdir)).stdout)
    assert [(row["backend"], row["status"]) for row in rows] == [("plain", "ok"), ("cpu", "skipped")]


def test_a_plugins_op_wins_over_a_built_in_one_whose_kernels_leave_it_alone(cli):
    op = 'class Mine(plugin.NumpyOp):\n    name = "softmax"\n'
    Path("mine.py").write_text(f"from gpubench import plugin\n@plugin.op\n{op}{SHAPES}{FORWARD}")
    Path("s.toml").write_text('batch = 2\n[[layer]]\nop = "softmax"\ninput = { features = 4 }')
    assert "no kernel for softmax" in cli("verify", "s.toml", "--device", "cpu", "--plugin", "mine.py", code=3).stdout


LAYOUTS = """
@plugin.kernel("conv", backend="cpu", layout=["batch", "row", "column", "channel", "filter"])
def channels_last(case, tile, b):
    return lambda stream: np.copyto(b["y"], b["x"] @ b["w"][:, :, 0, 0].T + b["b"])

class BatchLast(plugin.Kernel):
    name, batch_last = "batch_last", True

    def bind(self, tile, b):
        def run(stream):
            b["y"][:] = np.einsum("chwn,cf->fhwn", b["x"], b["w"][0, 0]) + b["b"][:, None, None, None]

        return plugin.Launch(run)

plugin.register(BatchLast, "conv", backend="cpu", passes=["forward"])
"""


def test_a_kernel_gets_its_buffers_in_the_order_of_axes_that_it_asks_for(cli):
    layer = "conv batch=2 channels=3 height=4 width=5 filters=6 kernel=1 pass=forward"
    options = "--device", "cpu", "--plugin", "p.py", "--kernel", "channels_last", "--kernel", "batch_last"
    Path("p.py").write_text(HEAD + LAYOUTS)
    assert [row["status"] for row in json.loads(cli("verify", layer, *options, "--format", "json").stdout)] == [
        "ok"
    ] * 2
    Path("p.py").write_text(HEAD + LAYOUTS.replace('"row", ', '"height", '))
    assert "x has batch, channel, row, column" in cli("verify", layer, *options, code=2).stderr


def test_a_plugin_with_no_kernel_in_the_run_is_named(cli):
    plugin = ROOT / "examples" / "cpu_matmul.py"
    done = cli("verify", "smoke", "--layer", "avg", "--pass", "forward", "--device", "cpu", "--plugin", plugin)
    assert "none of its kernels runs here" in done.stderr and "by_rows is for matmul on cpu" in done.stderr
