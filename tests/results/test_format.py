import json
import shutil
from pathlib import Path

import msgspec

import gpubench
from gpubench.analysis.histories import series_rows
from gpubench.results import Run, read_run, write_run
from gpubench.results.store import store_judging
from gpubench.results.table import read_table
from tests.conftest import ROOT

# Written by the first release. They must never be regenerated: every later version has to read them.
FORMAT_1 = Path(__file__).with_name("format-1.json")
RELEASED_ALEXNET = Path(__file__).with_name("released-alexnet.json")


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_a_format_1_file_is_read_whole(tmp_path):
    stored = json.loads(FORMAT_1.read_text())
    write_run(read_run(FORMAT_1), tmp_path / "out.json")
    assert contains(json.loads((tmp_path / "out.json").read_text()), stored)
    times = [case["median_ms"] for case in stored["cases"]]
    assert list(gpubench.load_results(FORMAT_1)["median_ms"]) == times


def test_storing_the_gates_measurements_keeps_a_later_versions_fields(tmp_path):
    stored = json.loads(FORMAT_1.read_text())
    stored["cases"][0]["from_a_later_version"] = 7
    (tmp_path / "in.json").write_text(json.dumps(stored))
    run = read_run(tmp_path / "in.json")
    run.gate_threshold = 0.02
    store_judging(run)
    assert contains(json.loads((tmp_path / "in.json").read_text()), stored | {"gate_threshold": 0.02})


def test_todays_ops_give_the_shapes_that_format_1_stored():
    """A case's key includes its shape, so a new field with a default would cut every history in two."""
    from gpubench.ops import OPS

    for case in read_run(FORMAT_1).cases:
        assert OPS[case.op].model_validate(case.shape).describe() == case.shape


def test_a_released_result_shares_its_history_with_a_current_one(tmp_path):
    for path in (RELEASED_ALEXNET, ROOT / "results/examples/alexnet-1-thread.json"):
        shutil.copy(path, tmp_path)
    assert series_rows(read_table(tmp_path)).groupby("series").size().tolist() == [2] * 29


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs/result.schema.json").read_text()) == json.loads(
        json.dumps(msgspec.json.schema(Run))
    )


def test_the_example_results_are_whole_and_can_be_compared():
    frame = gpubench.compare(*sorted((ROOT / "results/examples").glob("alexnet*.json")))
    assert frame["shared"].sum() >= 29
