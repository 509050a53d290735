"""Sequence and sparse suites, chains and whole steps, through the command line."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from gpubench.results import read_run
from gpubench.results.table import read_table
from gpubench.runner.remeasure import measure_again

QUICK = ("--no-tune", "--samples", 3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def suite(top, *layers):
    Path("s.toml").write_text(top + "".join(f"\n[[layer]]\n{layer.replace('; ', chr(10))}" for layer in layers))
    return "s.toml"


def images():
    return suite(
        "batch = 4\ninput = { channels = 3, height = 8, width = 6 }",
        'name = "a"; op = "conv"; filters = 4; kernel = 3; relu = true; passes = ["fwd", "wgrad"]',
        'name = "b"; op = "conv"; filters = 4; kernel = 1; repeat = 2; relu = true',
        'name = "pool"; op = "max_pool"; kernel = 2',
        'name = "fc"; op = "dense"; units = 5',
        'name = "loss"; op = "softmax_loss"',
    )


def tagger(more=""):
    return suite(
        f"batch = 4\ninput = {{ steps = 8, vocabulary = 9, lengths = [2, 8, 4, 2] }}\n{more}",
        'name = "words"; op = "embedding"; units = 6',
        'name = "lstm"; op = "lstm"; units = 4; direction = "both"',
        'name = "loss"; op = "softmax_loss"',
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_chain_feeds_pictures_forward_and_gradients_back(cli, device):
    Path("pictures").mkdir()
    wide = np.zeros((16, 60, 3), np.uint8)
    wide[:, 15:45] = (200, 128, 28)
    PIL.Image.fromarray(wide).save("pictures/ä.png")
    done = cli("verify", images(), "--device", device, "--images", "pictures", "--dump", "d")
    assert "1 pictures for a batch of 4" in done.stderr
    backend = "cpu" if device == "cpu" else "numba"
    a, pool, fc, back = (
        np.load(f"d/{name}.float32.{backend}.npz")
        for name in ("a.forward", "pool.forward", "fc.gradient", "pool.gradient")
    )
    assert (a["x"] == np.reshape([72, 0, -100], (3, 1, 1))).all()
    assert (fc["x"].ravel() == pool["y"].ravel()).all() and (back["dy"].ravel() == fc["dx"].ravel()).all()


def test_a_list_of_pictures_names_what_is_wrong_with_it(cli):
    PIL.Image.new("L", (5, 5)).save("a b.jpg")
    Path("bad.png").write_text("no")
    for text, code, said in (
        ("3 a b.jpg\r\na b.jpg 7", 0, "2 pictures"),
        ("\nnone.jpg", 2, "line 2"),
        ("bad.png", 2, "bad.png"),
    ):
        Path("list.txt").write_text(text)
        assert said in cli("verify", images(), "--device", "cpu", "--images", "list.txt", code=code).stderr


def test_a_chain_stops_at_a_kernel_that_is_wrong(cli):
    Path("p.py").write_text(
        "from gpubench import plugin\n@plugin.kernel('dense', backend='cpu')\n"
        "def zeros(case, tile, buffers):\n    return lambda stream: buffers['y'].fill(0)"
    )
    rows = json.loads(
        cli(
            "verify",
            images(),
            "--device",
            "cpu",
            "--chain",
            "--plugin",
            "p.py",
            "--kernel",
            "zeros",
            "--format",
            "json",
            code=1,
        ).stdout
    )
    assert [row["status"] for row in rows[:6]] == ["ok", "ok", "ok", "wrong", "skipped", "skipped"]


def test_layers_that_are_no_chain_are_refused_before_any_work(cli):
    assert (
        "gru1 gives a sequence of 43 features, but dense2 takes" in cli("verify", "--chain", "gru-ctc", code=2).stderr
    )


@pytest.mark.parametrize(
    ("network", "device"),
    [
        (images, "cpu"),
        (tagger, "cpu"),
        pytest.param(images, "cuda", marks=pytest.mark.gpu),
        pytest.param(tagger, "cuda", marks=[pytest.mark.gpu, pytest.mark.thorough]),
    ],
)
def test_the_whole_step_is_checked_and_set_beside_its_parts(cli, network, device):
    shown = cli("run", network(), "--device", device, "--step", *QUICK, "--out", "r.json").stdout
    assert "measured as one launch" in " ".join(shown.split())
    run = read_run("r.json")
    own = [step for step in run.steps if step.backend != "best"]
    assert [step.backend for step in own] == list(dict.fromkeys(case.backend for case in run.cases))
    for step in own:
        parts = sum(case.repeat * case.median_ms for case in run.cases if case.backend == step.backend)
        assert (step.status, len(step.samples_ms), step.parts_ms) == ("ok", 3, pytest.approx(parts))
        assert not step.own_buffers


@pytest.mark.parametrize("device", DEVICES)
def test_perplexity_is_the_dumps_own_without_padding(cli, device):
    done = cli("verify", tagger(), "--device", device, "--chain", "--dump", "d", "--format", "json")
    losses = [row for row in json.loads(done.stdout) if (row["layer"], row["pass"]) == ("loss", "forward")]
    assert losses
    for row in losses:
        dump = np.load(f"d/loss.forward.float32.{row['backend']}.npz")
        odds = np.exp(dump["x"].astype(float))
        chances = np.take_along_axis(odds, dump["labels"][..., None], 2)[..., 0] / odds.sum(2)
        live = np.arange(8)[:, None] < dump["lengths"]
        assert row["perplexity"] == pytest.approx(np.exp(-np.log(chances[live]).mean()), abs=1e-5)
    assert {"x", "w_ih", "w_hh", "b_ih", "b_hh", "dy", "y", "dw_hh", "lengths"} <= set(
        np.load(next(Path("d").glob("lstm.coef*")))
    )


def test_padded_and_bucketed_batches_are_reported_side_by_side(cli):
    from gpubench.report.variants import padding_frame
    from gpubench.results.frames import with_rates

    assert "bucketed" in cli("run", tagger("buckets = [2, 8]"), "--device", "cpu", *QUICK, "--out", "r.json").stdout
    run = read_run("r.json")
    padded, bucketed = padding_frame(with_rates(read_table(run))).to_dict("records")
    assert (padded["tokens"], padded["padding"], bucketed["tokens"], bucketed["padding"]) == (
        16,
        0.5,
        16,
        pytest.approx(0.2),
    )
    assert padded["tokens_s"] == pytest.approx(16e3 / sum(case.median_ms for case in run.cases if not case.variant_of))
    assert bucketed["ms"] == pytest.approx(sum(case.median_ms / 2 for case in run.cases if case.variant_of))


def test_a_sweep_says_where_dense_wins_and_a_missing_combination_is_named(cli):
    from gpubench.report.variants import crossover

    path = suite(
        "batch = 8",
        'name = "fc"; op = "dense"; units = 8; input = { features = 64, nonzeros = [1, 32] }',
        'op = "matmul"; m = 4; n = 4; k = 4; density_a = 0.5; transpose_a = true',
    )
    shown = cli("run", path, "--device", "cpu", *QUICK, COLUMNS="200").stdout
    assert "fc by density" in shown and "skipped: this backend has no kernel for transposed sparse times dense" in shown
    assert crossover([(0.1, 1), (0.3, 5)], 2).endswith("faster above a density of about 15%")
    assert "still" in crossover([(0.1, 1)], 2) and "already" in crossover([(0.1, 3)], 2)


def test_pytorchs_joint_backward_pass_is_counted_once(cli):
    pytest.importorskip("torch")
    rows = json.loads(
        cli(
            "run", tagger(), "--device", "cpu", "--backend", "torch", "--layer", "lstm", *QUICK, "--format", "json"
        ).stdout
    )
    by = {(row["backend"], row["pass"]): row for row in rows}
    assert by["torch", "gradient"]["step_ms"] == 0
    assert by["cpu", "gradient"]["vendor_ms"] + by["cpu", "coefficient"]["vendor_ms"] == pytest.approx(
        by["torch", "coefficient"]["median_ms"]
    )


def transformer(top="model = true", repeat=3):
    forward = f'repeat = {repeat}; passes = ["forward"]'
    return suite(
        f"{top}\nbatch = 2\ninput = {{ steps = 16, features = 64 }}",
        f'name = "norm"; op = "rms_norm"; {forward}',
        f'name = "attention"; op = "attention"; heads = 1; keys = 32; causal = true; {forward}',
        f'name = "out"; op = "dense"; units = 64; bias = false; {forward}',
        f'name = "residual"; op = "add"; {forward}',
    )


def test_a_models_step_is_measured_by_default_with_its_plugins_and_the_baseline(cli):
    pytest.importorskip("torch")
    Path("p.py").write_text(
        "from gpubench import plugin\n@plugin.torch_kernel('add')\ndef mine(x, w):\n    return x + w\n"
    )
    options = "--device", "cpu", *QUICK, "--out", "r.json"
    cli("run", transformer(), "--plugin", "p.py", "--backend", "torch", *options)
    best, baseline = read_run("r.json").steps
    assert (best.backend, best.status, sum(best.launches.values()), best.own_buffers) == ("best", "ok", 12, True)
    assert (baseline.status, baseline.launches) == ("ok", {"torch": 12})
    assert "cases sum to" in cli("run", transformer(), "--no-step", *options).stdout and not read_run("r.json").steps


def test_a_kernel_that_goes_wrong_only_among_others_fails_the_step(cli):
    Path("p.py").write_text(
        "import numpy as np\nfrom gpubench import plugin\nbound = []\n@plugin.kernel('add', backend='cpu')\n"
        "def latest(case, tile, buffers):\n    bound.append(buffers)\n"
        "    return lambda stream: np.add(buffers['x'], buffers['w'] * (bound[-1] is buffers), out=buffers['y'])"
    )
    options = "--plugin", "p.py", "--kernel", "latest", "--layer", "residual", "--step", "--device", "cpu"
    shown = " ".join(cli("run", transformer(), *options, *QUICK, code=1).stdout.split())
    assert "Cases: 1 ok" in shown and "is wrong: residual forward cpu" in shown


@pytest.mark.gpu
def test_a_small_transformers_step_is_one_graph(cli, gpu):
    """A simulator is asked for an H100, on which two backends share the step."""
    dtype = "float16" if gpu.info.sm >= 80 else "float32"
    cli("run", transformer(), "--device", "cuda", "--dtype", dtype, *QUICK, "--out", "r.json", SIMGPU_DEVICE="h100")
    (step,) = read_run("r.json").steps
    assert (step.status, step.timing.method, sum(step.launches.values())) == ("ok", "graph", 12)


def test_a_step_is_measured_again_as_it_was_first(cli):
    cli("run", transformer(), "--device", "cpu", *QUICK, "--out", "r.json")
    run = read_run("r.json")
    measure_again(run, set(read_table(run).query("is_step or layer == 'out'")["job"]), (), pytest.fail)
    assert [[one.status for one in row.again] for row in (*run.cases, *run.steps)] == [[], [], ["ok"], [], ["ok"]]
