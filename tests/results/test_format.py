import json
import shutil
from pathlib import Path

import gpubench
from gpubench.results import Run, read_run, write_run
from gpubench.results.history import load_history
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
    stored["cases"][0]["from_a_later_version"] = 7
    (tmp_path / "in.json").write_text(json.dumps(stored))
    write_run(read_run(tmp_path / "in.json"), tmp_path / "out.json")
    assert contains(json.loads((tmp_path / "out.json").read_text()), stored)
    times = [case["median_ms"] for case in stored["cases"]]
    assert list(gpubench.load_results(FORMAT_1)["median_ms"]) == times
    (cases,) = load_history(tmp_path, print).values()
    assert [series.times_ms for series in cases.values()] == [[ms] for ms in times]


def test_todays_ops_give_the_shapes_that_format_1_stored():
    """A case's key includes its shape, so a new field with a default would cut every history in two."""
    from gpubench.ops import OPS

    for case in read_run(FORMAT_1).cases:
        assert OPS[case.op].model_validate(case.shape).describe() == case.shape


def test_a_released_result_shares_its_history_with_a_current_one(tmp_path):
    for path in (RELEASED_ALEXNET, ROOT / "results/examples/alexnet-1-thread.json"):
        shutil.copy(path, tmp_path)
    (cases,) = load_history(tmp_path, print).values()
    assert [len(series.times_ms) for series in cases.values()] == [2] * 29


def test_the_published_schema_is_current():
    published, current = json.loads((ROOT / "docs/result.schema.json").read_text()), Run.model_json_schema()
    for name, model in ({"Run": current} | current["$defs"]).items():
        theirs = published if name == "Run" else published["$defs"][name]
        assert (theirs["properties"].keys(), theirs.get("required")) == (
            model["properties"].keys(),
            model.get("required"),
        )


def test_the_example_results_are_whole_and_can_be_compared():
    frame = gpubench.compare(*sorted((ROOT / "results/examples").glob("alexnet*.json")))
    assert frame["shared"].sum() >= 29
