"""What `llm` answers, and what the other commands make of its result."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpubench.devices import DeviceInfo
from gpubench.errors import InputError
from gpubench.llm.question import Question, suite_for
from gpubench.results import read_run, write_run
from gpubench.results.format import case_facts
from gpubench.suite import expand
from tests.runs import case, save

H100 = DeviceInfo(kind="cuda", name="NVIDIA H100", architecture="sm_90", memory_bytes=80 * 10**9)
TINY = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128, "torch_dtype": "bfloat16",
}  # fmt: skip


def suite_of(model, device=H100, **asked):
    question = Question(model, **asked)
    return suite_for(question, question.shapes(), device)


def result(path, times, day=0, name="NVIDIA H100", collective_ms=0.01, **asked):
    """A made-up run of Llama 3.1 8B whose steps, from the prompt's on, take these times."""
    suite, cases = suite_of("llama-3.1-8b", **asked), []
    for entry in expand(suite):
        own = entry.place | entry.held_bytes | case_facts(entry.case)
        if entry.case.op.spans_devices:
            own |= {"backend": "distributed"} | ({} if collective_ms else {"status": "skipped", "reason": "one GPU"})
        cases.append(case(0, collective_ms if entry.case.op.spans_devices else 1.0, **own))
    firsts = {one["step_name"]: one for one in reversed(cases)}
    kept = "step_name", "dtype", "batch", "timing"
    steps = [
        {key: firsts[step][key] for key in kept}
        | {"backend": "cupy", "status": "ok", "median_ms": ms, "samples_ms": [ms] * 9}
        for step, ms in zip(dict.fromkeys(one["step_name"] for one in cases), times, strict=True)
    ]
    record = {"name": suite.name, "layers": [layer.describe() for layer in suite.layers]}
    hardware = {"memory_bytes": H100.memory_bytes}
    return save(Path(path), day, cases, name, hardware, suite=record, steps=steps, serving=suite.serving)


def rows(cli, *words, **options):
    return json.loads(cli(*words, "--format", "json", **options).stdout)


def text(cli, *words, **options):
    return " ".join(cli(*words, **options).stdout.split())


def test_the_figures_follow_from_the_measured_steps(cli):
    result("r.json", [40, 8, 10], batches=[8, 1, 1000], prompt=1000, generate=101, price=3.6)
    one, eight, many = rows(cli, "report", "r.json")
    a_token = 32 * 2 * 8 * 128 * 2  # layers, keys and values, heads, their size, bytes
    assert (eight["weight_bytes"], eight["cache_bytes"]) == (2 * 8_030_261_248, 8 * 1101 * a_token)
    assert eight["largest_batch"] == (72 * 10**9 - 2 * 8_030_261_248) // (1101 * a_token) == 387
    assert (one["token_ms"], eight["first_token_ms"], eight["token_ms"]) == (8, 40, 10)
    assert eight["tokens_per_s"] == pytest.approx(8 * 101 / (8 * 0.040 + 100 * 0.010))
    assert eight["cost_per_million"] == pytest.approx(1e6 / eight["tokens_per_s"] * 0.001)
    assert (many["fits"], many["first_token_ms"], many["token_ms"], many["tokens_per_s"]) == (False, None, None, None)
    said = text(cli, "report", "r.json")
    assert "the weights take 16.1 GB. At batch 8, the first token comes after 40.0 ms and each next one after" in said
    assert "10.0 ms: 612 tokens/s, 1.63 for a million." in said and "where the time goes" in said
    assert "speed against the total" in cli("report", "r.json", "--format", "html").stdout


@pytest.mark.parametrize(("collective_ms", "said"), [(0.01, "included"), (None, "left out")])
def test_several_gpus_add_their_collectives_or_say_that_they_are_left_out(cli, collective_ms, said):
    result("r.json", [20, 5], collective_ms=collective_ms, batches=[8], gpus=2, price=3.6)
    (row,) = rows(cli, "report", "r.json")
    assert row["token_ms"] == pytest.approx(5 + (2 * 32 + 2) * (collective_ms or 0)) and row["communication"] == said
    assert row["cost_per_million"] == pytest.approx(1e6 / row["tokens_per_s"] * 0.002)
    shown = text(cli, "report", "r.json")
    assert ("(communication is left out)" in shown and "5.00†" in shown) == (said == "left out")


def test_a_layer_that_nothing_could_run_leaves_no_answer_but_a_collective_does_not(cli):
    run = read_run(result("r.json", [20, 5], collective_ms=None, batches=[8], gpus=2))
    assert run.exit_code == 0
    for one in (one for one in run.cases if one.layer.endswith("qkv")):
        one.status, one.median_ms, one.reason = "skipped", None, "no kernel"
    run.steps = []
    write_run(run, Path("r.json"))
    said = text(cli, "report", "r.json")
    assert run.exit_code == 3 and "There are no times" in said and "where the time goes" not in said


def test_a_comparison_has_no_table_of_tokens_where_no_step_has_a_time(cli):
    for day, name in enumerate(("a.json", "b.json")):
        run = read_run(result(name, [20, 5], day, batches=[8]))
        run.steps, run.cases = [], [one for one in run.cases if one.layer.endswith("qkv")]
        write_run(run, Path(name))
    assert "tokens" not in cli("compare", "a.json", "b.json").stdout.splitlines()


def test_a_comparison_gives_the_cost_of_a_million_tokens_on_each_card(cli):
    result("a.json", [100, 20], name="NVIDIA A100", batches=[8], generate=101)
    result("h.json", [50, 10], batches=[8], generate=101)
    said = text(cli, "compare", "a.json", "h.json", "--price", "A100=1.5", "--price", "H100=2.5")
    assert "A million tokens cost 1.20 on NVIDIA H100 at batch 8, 1.44 on NVIDIA A100 at batch 8." in said
    assert "is 2.00x as fast" in said and "precisions" not in said


def test_two_precisions_are_set_side_by_side_but_never_judged_as_one_work(cli):
    result("wide.json", [50, 10], batches=[8])
    result("narrow.json", [50, 5], day=1, batches=[8], weights="int4")
    said = text(cli, "compare", "wide.json", "narrow.json")
    assert "runner-0 is in bfloat16, runner-1 is in bfloat16 with int4 weights" in said
    compared = {row["layer"]: row for row in rows(cli, "compare", "wide.json", "narrow.json")}
    assert compared["decode at batch 8"]["speedup"] == 2 and compared["decode8.qkv"]["verdict"] == "same"
    judged = rows(cli, "compare", "wide.json", "narrow.json", "--fail-on-slower")
    assert {row["verdict"] for row in judged if row["layer"] == "decode8.qkv"} == {"unmatched"}


@pytest.mark.parametrize("dtypes", [("float16", "float16"), ("float8_e4m3", "bfloat16")])
def test_so_are_two_dtypes_of_any_model(cli, dtypes):
    for name, each, ms in (("wide", ("bfloat16",) * 2, 2.0), ("narrow", dtypes, 1.0)):
        cases = [case(index, ms, dtype=dtype, weight_bytes=100) for index, dtype in enumerate(each)]
        save(Path(f"{name}.json"), int(ms), cases)
    assert [row["speedup"] for row in rows(cli, "compare", "wide.json", "narrow.json")] == [2, 2]
    said = text(cli, "compare", "wide.json", "narrow.json")
    assert "is 2.00x as fast" in said and f"is in {' and '.join(sorted(set(dtypes)))}" in said


def test_the_gate_judges_each_step_by_itself(cli):
    Path("nights").mkdir()
    for day in range(10):
        result(f"nights/{day}.json", [50, 10 if day < 8 else 13], day, batches=[1])
    verdicts = rows(cli, "gate", "nights/9.json", "--history", "nights", code=1)
    assert [row["layer"] for row in verdicts if row["verdict"] != verdicts[0]["verdict"]] == ["decode at batch 1"]


@pytest.mark.parametrize(
    ("model", "asked", "advice"),
    [
        ("llama-3.1-70b", {}, "--gpus 2, or with --weights int4"),
        ("llama-3.1-8b", {"batches": [350]}, "--batch 333, or with --gpus 2, or with --weights int8"),
    ],
)
def test_a_model_that_does_not_fit_is_told_what_would(model, asked, advice):
    suite = suite_of(model, **asked)
    assert not suite.layers and suite.serving.advice == f"It would fit with {advice}."


def test_if_nothing_fits_nothing_is_run_and_the_sizes_are_still_given(cli):
    done = cli("llm", "deepseek-v3", "--weights", "none", "--device", "cpu", "--batch", 2, "--format", "json", code=3)
    (row,) = json.loads(done.stdout)
    assert (row["fits"], row["largest_batch"], row["token_ms"], row["dtype"]) == (False, 0, None, "float32")
    assert row["cache_bytes"] == 2 * 1280 * 61 * 576 * 4 and "does not fit" in done.stderr
    assert not Path("results").exists()


def test_a_device_without_the_dtype_says_what_it_runs_in():
    turing = suite_of("qwen3-0.6b", replace(H100, architecture="sm_75")).serving
    assert turing.dtype == "float16" and "no bfloat16" in turing.notes[0]
    eight = suite_of("qwen3-0.6b", dtype="fp8")
    assert (eight.serving.dtype, eight.serving.weights) == ("bfloat16", "fp8")
    assert {layer.dtypes for layer in eight.layers} == {("bfloat16",)}


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"batches": [0]}, "--batch"),
        ({"prompt": -1}, "--prompt"),
        ({"gpus": 3}, "1, 2, 4"),
        ({"weights": "nf4"}, "nf4"),
        ({"dtype": "int7"}, "--dtype"),
        ({"dtype": "fp8", "weights": "int4"}, "contradicts"),
    ],
)
def test_a_bad_option_is_named(asked, said):
    with pytest.raises(InputError, match=said):
        suite_of("llama-3.1-8b", **asked)


def test_a_config_is_measured_on_the_cpu_and_joins_a_history(cli):
    pytest.importorskip("torch")
    pytest.importorskip("transformers", reason="needs torch and transformers")
    Path("tiny").mkdir()
    Path("tiny/config.json").write_text(json.dumps(TINY))
    asked = "--batch", 2, "--prompt", 20, "--generate", 6, "--device", "cpu", "--no-tune", "--samples", 3
    cli("nightly", "tiny", *asked, "--history", "nights", "--reports", "reports")
    (file,) = Path("nights").glob("*.json")
    run, (row,) = read_run(file), rows(cli, "report", file)
    assert [step.median_ms for step in run.steps] == [row["first_token_ms"], row["token_ms"]]
    assert {one.status for one in run.cases} == {"ok"} and row["measured"]
    assert "only in float32" in text(cli, "report", file)


SHORT = "qwen3-0.6b", "--batch", 1, "--prompt", 4, "--generate", 2, "--no-tune", "--no-step", "--samples", 2


def test_every_device_gets_the_models_suite_and_chosen_layers_are_listed(cli):
    said = text(cli, "llm", *SHORT, "--layer", "decode1.q_norm", "--device", "all", "--backend", "cpu", "--out", "each")
    (file,) = Path("each").iterdir()
    assert [one.layer for one in read_run(file).cases] == ["decode1.q_norm"]
    assert "since --layer left some of its layers out" in said and "cases on cpu" in said


def test_a_fleet_in_which_the_model_does_not_fit_exits_3_and_one_is_never_sharded(cli):
    many = "--device", "all", "--backend", "cpu"
    assert "does not fit at batch 1" in cli("llm", "deepseek-v3", "--weights", "none", *many, code=3).stderr
    assert "not both" in cli("llm", "qwen3-0.6b", "--gpus", 2, *many, code=2).stderr


@pytest.mark.parametrize("kind", ["all_reduce", "qkv"])
def test_a_shared_case_marks_the_shares_and_a_shared_collective_the_step_too(cli, kind):
    run = read_run(result("r.json", [20, 5], collective_ms=1.0, batches=[8], gpus=2))
    for one in (one for one in run.cases if one.layer.endswith(kind)):
        one.flags, one.median_ms = ["shared"], 5.0
    write_run(run, Path("r.json"))
    assert rows(cli, "report", "r.json")[0]["usable"] == (kind == "qkv")
    assert "%?" in text(cli, "report", "r.json")
