"""Verdicts on a healthy card's readings, and on those readings with a fault planted."""

import json
from pathlib import Path

import pytest
from msgspec import structs

from gpubench import load_suite
from gpubench.analysis.health import is_healthy
from gpubench.analysis.health import vitals_of as vitals_of_table
from gpubench.devices.datasheets import DATASHEETS
from gpubench.report.ci import as_github_benchmark
from gpubench.report.health import health_page
from gpubench.results import write_run
from gpubench.results.format import case_facts
from gpubench.results.table import read_table
from gpubench.suite import expand
from tests.runs import case, made_up

H100 = "NVIDIA H100 80GB HBM3"
# As a real H100 reports itself under load.
CARD = {"link_width": 16, "max_link_width": 16, "link_generation": 5, "max_link_generation": 5, "memory_gb_s": 3352}
CARD |= {"corrected_errors": 0, "uncorrected_errors": 0, "remapped_rows": 0, "default_power_limit_w": 700}
CONDITIONS = {"clock_mhz": 1755, "max_clock_mhz": 1980, "temperature_c": 59, "power_limit_w": 700}
CONDITIONS |= {"throttle_reasons": ["power cap"]}
# In GB/s or GFLOP/s.
RATES = {"memory": 3000, "to-device": 50, "from-device": 50, "peers": 380, "patterns": 2900, "launch": 1}
RATES |= {"all-reduce": 600}
RATES |= {"float32": 51e3, "tf32": 380e3, "float16": 760e3, "bfloat16": 780e3, "float8_e4m3": 1400e3}


def examined(name=H100, units=132, card=(), conditions=(), rates=(), changes=()):
    cases = []
    for entry in expand(load_suite("health")):
        facts = case_facts(entry.case)
        rate = (RATES | dict(rates))[entry.case.dtype if facts["is_product"] else entry.layer]
        ms = (facts["flops"] or facts["bytes"] or 3000) / rate / 1e6
        found = {"card": CARD | dict(card), "figures": {"cuda:1": rate} if entry.layer == "peers" else {}}
        fields = facts | {"layer": entry.layer, "conditions": CONDITIONS | dict(conditions), "examination": found}
        cases.append(case(0, ms, **fields | dict(changes).get(entry.layer, {})))
    return made_up(0, cases, name, {"units": units, "architecture": "sm_90"})


def vitals_of(run):
    return vitals_of_table(read_table(run))


def faults(run):
    return {vital.check: vital.cause for vital in vitals_of(run) if vital.verdict == "fault"}


def test_a_healthy_card_at_its_power_cap_is_healthy_and_stands_beside_its_datasheet():
    vitals = {vital.check: vital for vital in vitals_of(examined())}
    assert {vital.verdict for vital in vitals.values()} == {"ok", "measured"}
    assert vitals["bfloat16 peak"].share == pytest.approx(780 / 989.4)
    assert vitals["memory bandwidth"].expected == "2,916 to 3,184 GB/s"
    assert health_page({"cuda:0": examined()}).blocks[0].text == f"{H100} is healthy."


def test_a_narrow_link_is_named_as_the_cause_of_slow_copies():
    found = faults(examined(card={"link_width": 8}, rates={"to-device": 25, "from-device": 25}))
    assert found.keys() == {"PCIe link", "copy from the host", "copy to the host"}
    assert all(cause.startswith("the link is x8 of x16") for cause in found.values())


def test_a_hot_card_is_throttled_for_heat():
    hot = {"clock_mhz": 900, "temperature_c": 91, "throttle_reasons": ["software thermal"]}
    found = faults(examined(conditions=hot, rates={"float16": 400e3}))
    assert found.keys() == {"throttling", "float16 peak", "float16"} and all("91 C" in one for one in found.values())


@pytest.mark.parametrize(
    ("card", "check"), [({"uncorrected_errors": 1}, "ECC errors"), ({"remapping_pending": True}, "remapped rows")]
)
def test_memory_errors_are_faults_unless_they_were_corrected(card, check):
    assert faults(examined(card=card)).keys() == {check}
    assert not faults(examined(card={"corrected_errors": 3, "remapped_rows": 1}))


def test_a_lowered_power_limit_is_named():
    assert (
        "300 W of 700 W"
        in faults(examined(conditions={"power_limit_w": 300}, rates={"bfloat16": 400e3}))["bfloat16 peak"]
    )


def test_a_card_that_another_process_uses_is_not_condemned():
    assert not faults(examined(rates={"memory": 1000}, changes={"memory": {"flags": ["shared"]}}))


@pytest.mark.parametrize(
    "device", [{"name": f"{H100} MIG 1g.10gb", "units": 16}, {"card": {"is_partitioned": True}}], ids=["name", "driver"]
)
def test_a_mig_slice_is_held_to_no_datasheet(device):
    vitals = vitals_of(examined(**device, rates={"memory": 380, "float16": 90e3, "to-device": 20}))
    assert is_healthy(vitals) and not any(vital.share for vital in vitals)


def test_an_unknown_card_is_held_only_to_its_drivers_figures():
    assert faults(examined("NVIDIA H100", rates={"memory": 1500, "bfloat16": 1e3})).keys() == {"memory bandwidth"}


def test_a_stored_result_is_reported_as_health_and_compared_as_any_other(cli):
    write_run(examined(), Path("a.json"))
    write_run(structs.replace(examined(card={"link_width": 8}, rates={"to-device": 25}), id="b"), Path("b.json"))
    assert "UNHEALTHY" in cli("report", "b.json").stdout.splitlines()[1]
    rows = json.loads(cli("compare", "a.json", "b.json", "--format", "json").stdout)
    assert [row["layer"] for row in rows if row["verdict"] == "slower"] == ["to-device"]


def test_a_card_whose_memory_was_taken_is_not_called_healthy():
    skipped = {"status": "skipped", "reason": "it does not fit", "median_ms": None, "flags": ["too_large"]}
    run = examined(changes={"memory": skipped})
    assert "not fully checked" in health_page({"cuda:0": run}).blocks[0].text and run.exit_code == 3


def test_a_fault_fails_the_stored_results_junit(cli):
    write_run(examined(card={"link_width": 8}), Path("h.json"))
    assert "x8 of x16" in cli("report", "h.json", "--format", "junit").stdout


@pytest.mark.parametrize("errors", [0, 2])
def test_a_fault_fails_the_gate_though_no_time_has_changed(cli, errors):
    write_run(examined(card={"uncorrected_errors": errors}), Path("nights/1.json"))
    said = cli("gate", "nights/1.json", "--history", "nights", code=int(errors > 0)).stdout
    junit = cli("gate", "nights/1.json", "--history", "nights", "--format", "junit", code=int(errors > 0)).stdout
    assert ('name="ECC errors"' in junit) == bool(errors)
    for text in (said, cli("history", "nights").stdout):
        assert ("ECC errors check (fault)" in " ".join(text.split())) == bool(errors)


def verdicts(run):
    return {vital.check: vital.verdict for vital in vitals_of(run)}


def at_share(name, share, **others):
    """A listed card whose memory is healthy, and whose products reach a share of their datasheet."""
    sheet = DATASHEETS[name]
    rates = {dtype: share * (sheet.gflop_s(dtype) or 1) for dtype in RATES if "float" in dtype or dtype == "tf32"}
    rates |= {"memory": 0.88 * sheet.memory_gb_s} | others.pop("rates", {})
    return examined(name, sheet.multiprocessors, rates=rates, **others)


@pytest.mark.parametrize("name", DATASHEETS)
def test_every_listed_card_is_healthy_near_its_datasheet_and_faulty_at_a_fifth_of_it(name):
    assert set(verdicts(at_share(name, 0.8)).values()) == {"ok", "measured"}
    assert "float16 peak" in faults(at_share(name, 0.2))


@pytest.mark.parametrize(
    ("name", "share", "verdict"),
    [
        ("NVIDIA H200", 0.49, "fault"),
        (H100, 0.5, "fault"),
        ("NVIDIA H100 PCIe", 0.5, "measured"),
        ("NVIDIA H100 NVL", 0.5, "measured"),
        ("NVIDIA A100 80GB PCIe", 0.58, "measured"),
        ("NVIDIA H100 PCIe", 0.3, "low"),
    ],
)
def test_a_card_is_held_to_its_own_range_and_not_its_twins(name, share, verdict):
    run = at_share(name, share)
    assert verdicts(run)["bfloat16 peak"] == verdict
    assert health_page({"cuda:0": run}).blocks[0].text != f"{name} is healthy."


@pytest.mark.parametrize(
    ("name", "lanes", "generation", "slot", "gb_s", "link", "copies"),
    [
        ("NVIDIA L4", 8, 4, None, 13, "ok", "ok"),
        ("NVIDIA L4", 8, 4, None, 6, "ok", "fault"),
        ("NVIDIA L4", 4, 4, None, 6, "fault", "fault"),
        ("NVIDIA A10G", 8, 4, None, 13, "ok", "ok"),
        ("NVIDIA A100-SXM4-80GB", 8, 4, None, 13, "fault", "fault"),
        ("NVIDIA A40", 8, 4, 8, 13, "ok", "ok"),
        ("NVIDIA A40", 8, 4, 16, 13, "fault", "fault"),
        ("NVIDIA A40", 8, 4, None, 13, "low", "ok"),
        ("NVIDIA A40", 16, 3, None, 13, "low", "ok"),
        ("NVIDIA A40", 16, 1, None, 3, "fault", "fault"),
        ("NVIDIA GB10", 1, 1, None, 58, "not run", "measured"),
        ("NVIDIA GH200 480GB", 1, 4, None, 380, "not run", "measured"),
        ("NVIDIA RTX A4000", 1, 4, None, 1.6, "fault", "fault"),
    ],
)
def test_a_narrow_link_is_a_fault_only_where_it_should_be_wider(name, lanes, generation, slot, gb_s, link, copies):
    card = {"link_width": lanes, "link_generation": generation, "max_link_generation": 4, "slot_link_width": slot}
    found = verdicts(examined(name, 1, card, rates={"to-device": gb_s, "from-device": gb_s}))
    assert (found["PCIe link"], found["copy to the host"]) == (link, copies)


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        ({}, "ok"),
        ({"polls": 1}, "ok"),
        ({"throttle_reasons": ["software thermal"]}, "ok"),
        ({"polls": 400}, "fault"),
        ({"clock_mhz": 495}, "fault"),
        ({"temperature_c": 90}, "fault"),
    ],
)
def test_a_throttle_bit_is_a_fault_only_if_it_lasted_or_did_harm(seen, verdict):
    conditions = CONDITIONS | {"throttle_reasons": ["hardware slowdown"]} | seen
    assert verdicts(examined(changes={"sustained": {"conditions": conditions}}))["throttling"] == verdict


def test_a_throttle_bit_that_every_check_saw_is_a_fault():
    assert faults(examined(conditions={"throttle_reasons": ["power brake"]})).keys() == {"throttling"}


@pytest.mark.parametrize(
    ("card", "check", "verdict"),
    [
        ({"lifetime_uncorrected_errors": 2}, "lifetime ECC errors", "low"),
        ({"lifetime_uncorrected_errors": 0, "lifetime_corrected_errors": 9}, "lifetime ECC errors", "measured"),
        ({"retired_pages": 3}, "retired pages", "ok"),
        ({"retired_pages": 60}, "retired pages", "fault"),
        ({"retired_pages": 1, "retirement_pending": True}, "retired pages", "fault"),
        ({"repair_pending": False}, "repairs", "ok"),
        ({"repair_pending": True}, "repairs", "fault"),
        ({"unrepairable": True}, "repairs", "fault"),
    ],
)
def test_what_outlasts_a_reload_of_the_driver_is_judged(card, check, verdict):
    assert verdicts(examined(card=card))[check] == verdict


def test_github_benchmark_gets_each_cards_times():
    runs = {"cuda:0": examined(), "cuda:1": examined(rates={"memory": 1500})}
    times = {entry["name"]: entry["value"] for entry in json.loads(as_github_benchmark(health_page(runs)))}
    assert len(times) == 2 * len(runs["cuda:0"].cases)
    assert times["cuda:1 time of memory"] == pytest.approx(2 * times["cuda:0 time of memory"])


@pytest.mark.parametrize(
    ("ran", "said"), [((), "was not checked"), (("patterns",), "shows no fault. Its speed is not rated")]
)
def test_a_card_whose_rates_were_not_measured_is_not_called_healthy(ran, said):
    skipped = {"status": "skipped", "reason": "no kernel"}
    run = examined(changes={case.layer: skipped for case in examined().cases if case.layer not in ran})
    assert health_page({"cuda:0": run}).blocks[0].text.startswith(f"{H100} {said}")
