"""A report opens with its conclusion, and an outsider can read the rest."""

import json
from pathlib import Path

import pandas as pd
import pytest

from gpubench.analysis.causes import causes_of
from gpubench.report.sweeps import sweeps_of
from gpubench.results.frames import load_results, with_rates
from gpubench.results.table import read_table, rows_in
from tests.conftest import public
from tests.runs import case, made_up, save

A100, H100 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"
USAGE = {"threads": 256, "registers": 96, "shared_bytes": 0, "local_bytes": 0, "occupancy": 0.5, "blocks": 1000}


def flat(done):
    return " ".join(done.stdout.split())


def two_cards(**changes):
    save(Path("a.json"), 0, [case(0, 4.0), case(1, 8.0, **{"pass": "gradient"})], A100, {"architecture": "sm_80"})
    cases = [case(0, 1.0, **changes), case(1, 2.0, **{"pass": "gradient"}, **changes)]
    save(Path("h.json"), 0, cases, H100, {"architecture": "sm_90"})


def test_a_long_report_leads_with_its_total_and_costliest_cases_and_full_gives_the_rest(cli):
    save(
        Path("r.json"),
        0,
        [case(index, 1.0 + index, layer=f"a_rather_long_name_of_a_layer_{index}") for index in range(500)],
    )
    lines = cli("report", "r.json").stdout.splitlines()
    assert lines[1].startswith("One step's cases sum to 125 s") and len(lines) < 70
    assert next(line for line in lines[3:] if "a_rather" in line).startswith("a_rather_long_name_of_a_layer_499 ")
    assert cli("report", "r.json", "--full").stdout.count("\na_rather_long") >= 500


def test_prices_give_work_for_the_money_and_energy_says_where_it_is_from(cli):
    two_cards()
    shown = flat(cli("compare", "a.json", "h.json", "--price", "a100=1", "--price", "H100=2.5"))
    assert f"{H100} is 4.00x as fast as {A100}" in shown and f"{H100} does the most work for the money, 1.60x" in shown
    row = json.loads(cli("compare", "a.json", "h.json", "--format", "json").stdout)[0]
    assert (row["other_energy_source"], row["other_gflop_a_joule"]) == ("rated", pytest.approx(2 / (700 * 0.003)))
    two_cards(energy_j=0.25)
    row = json.loads(cli("compare", "a.json", "h.json", "--format", "json").stdout)[0]
    assert (row["other_energy_source"], row["other_gflop_a_joule"]) == ("measured", 4)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--price", "NVIDIA=1", "could be"),
        ("--price", "B200=1", "no device is called"),
        ("--price", "H100=1,500", "thousands"),
        ("--price", "H100=30.000", "thousands"),
        ("--layer", "nothing", "no layer matches"),
        ("--dtype", "fp8", "no float8_e4m3"),
    ],
)
def test_a_choice_that_fits_no_result_is_refused(cli, option, value, cause):
    two_cards()
    assert cause in cli("compare", "a.json", "h.json", option, value, code=2).stderr


@pytest.mark.parametrize("choice", [("--layer", "*1"), ("--pass", "dgrad")])
def test_a_comparison_can_be_narrowed(cli, choice):
    two_cards()
    assert "2.00 ms against 8.00 ms" in flat(cli("compare", "a.json", "h.json", *choice))


def test_two_models_are_each_at_their_fastest_backend_and_one_held_back_by_its_kernels_is_named(cli):
    half = {"dtype": "bfloat16"}
    save(Path("a.json"), 0, [case(0, 4.0, **half)], A100, {"architecture": "sm_80"})
    for backends, expected in (({"cupy": 2.0}, "2.00x"), ({"cupy": 2.0, "triton": 1.0}, "4.00x")):
        save(
            Path("h.json"),
            0,
            [case(0, ms, backend=name, **half) for name, ms in backends.items()],
            H100,
            {"architecture": "sm_90"},
        )
        shown = flat(cli("compare", "a.json", "h.json"))
        assert f"is {expected} as fast" in shown and (f"{H100} is undersold" in shown) == ("triton" not in backends)


def test_many_devices_get_a_row_a_dtype_whose_step_and_speed_up_are_of_one_set(cli):
    for number in range(1, 8):
        cases = [
            case(0, 12 / number),
            case(1, 1.0),
            case(0, 6 / number**2, dtype="float16"),
            *[case(2, 50.0)] * (number > 1),
        ]
        save(Path(f"f/{number}.json"), 0, cases, f"Card {number}")
    rows = {(row["device"], row["dtype"]): row for row in json.loads(cli("compare", "f", "--format", "json").stdout)}
    assert (rows["Card 6", "float32"]["step_ms"], rows["Card 6", "float32"]["device_speedup"]) == (
        3,
        pytest.approx(13 / 3),
    )
    assert rows["Card 6", "float16"]["device_speedup"] == pytest.approx(36)
    assert cli("compare", "f").stdout.splitlines()[1].startswith("Card 7 is the fastest in float32")


def test_the_share_of_the_datasheet_needs_the_exact_model():
    shares = [load_results(made_up(0, [case(0, 0.1)], name))["of_datasheet"][0] for name in (H100, "NVIDIA H100")]
    assert shares[0] == pytest.approx(10 / 66.9) and pd.isna(shares[1])


def test_a_wild_spread_is_noisy_however_few_the_samples():
    frame = load_results(made_up(0, [case(0, 1.0, samples_ms=[0.9, 1.0, 95.0]), case(1, 1.0)]))
    assert frame["flags"].tolist() == [["noisy"], []]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tile_fill": 0.5}, "tile padding"),
        ({"usage": USAGE | {"blocks": 30}}, "too few blocks"),
        ({"usage": USAGE | {"blocks": 110}}, "a part-filled last wave"),
        ({"usage": USAGE | {"occupancy": 0.1}}, "low occupancy"),
        ({"usage": USAGE | {"local_bytes": 64}}, "spills"),
        ({"flags": ["near_floor"]}, "launch overhead"),
        ({"bytes": 9 * 10**8}, "memory bandwidth"),
        ({"flops": 9 * 10**9}, "arithmetic"),
        ({}, "nothing that stands out"),
    ],
)
def test_profile_names_the_likely_cause(changes, cause):
    run = made_up(0, [case(0, 1.0, **{"usage": USAGE} | changes)], hardware={"units": 100})
    assert [one.name for one in causes_of(*rows_in(with_rates(read_table(run))))] == [cause]


def test_the_four_slow_cards_of_a_real_fleet_are_named_with_their_causes(cli):
    for card, readings in pd.read_csv(public("hardware/fleet_sgemm.csv.gz")).groupby("card").median().iterrows():
        conditions = readings[["clock_mhz", "temperature_c", "power_w"]].to_dict()
        save(
            Path(f"f/{card}.json"),
            0,
            [case(0, readings["time_ms"], conditions=conditions)],
            machine={"name": f"card{card}"},
        )
    rows = json.loads(cli("compare", "f", "--format", "json").stdout)
    found = {
        row["name"]: [cause.partition(" (")[0] for cause in row["causes"]]
        for row in rows
        if row["verdict"] != "typical"
    }
    every = ["low clock", "hot", "low power"]
    assert found == {"card76": every, "card233": every, "card124": every[2:], "card213": every[:2]}


@pytest.mark.parametrize(
    ("table", "finding"),
    [
        ("hardware/published_attention.csv", "B200, is"),
        ("hardware/published_gemm.csv", "NVIDIA B200 float8_e4m3 sum 60 of 60"),
        ("deepbench/results_train_conv.csv", "NV_V100 is the fastest in float32"),
    ],
)
def test_published_times_import_and_compare(cli, table, finding):
    cli("import", public(table), "--out", "published")
    assert finding in flat(cli("compare", "published"))


def test_a_price_can_name_a_machine_label(cli):
    for label, ms in (("spot", 2.0), ("reserved", 2.0)):
        save(Path(f"{label}.json"), 0, [ms], H100, machine={"name": label, "label": label})
    shown = flat(cli("compare", "reserved.json", "spot.json", "--price", "spot=1", "--price", "reserved=3"))
    assert "(spot) does the most work for the money, 3.00x" in shown


def test_every_total_of_three_sides_covers_the_same_cases(cli):
    for name, times in (("a", [8.0, 100.0]), ("b", [4.0, 50.0]), ("c", [6.0])):
        cases = [case(index, ms, dtype=["float32", "bfloat16"][index]) for index, ms in enumerate(times)]
        save(Path(f"{name}.json"), 0, cases, name.upper())
    assert "B, is 2.00x as fast as A" in flat(cli("compare", "a.json", "b.json", "c.json"))


def test_a_case_that_failed_on_the_base_is_counted_once(cli):
    save(Path("a.json"), 0, [case(0, 1.0), case(1, None, status="wrong", reason="off")], "A")
    others = [save(Path(f"{name}.json"), 0, [1.0, 1.0], name) for name in "BC"]
    assert "1 case FAILED" in flat(cli("compare", "a.json", *others))


def swept(index, batch, ms, **changes):
    return case(index, ms, batch=batch, shape={"batch": batch, "units": index + 1}, **changes)


def test_a_point_of_a_sweep_that_lacks_a_layer_has_no_time(cli):
    too_large = swept(1, 4096, None, status="skipped", reason="too large")
    frame = read_table(made_up(0, [swept(0, 8, 1.0), swept(1, 8, 2.0), swept(0, 4096, 5.0), too_large]))
    (sweep,) = sweeps_of(frame, frame["backend"])
    assert sweep.ms["cupy"].fillna(0).tolist() == [3.0, 0]


def test_a_compared_sweep_keeps_a_plugins_time_apart_from_the_built_in_kernels(cli):
    cases = [
        swept(0, batch, ms, kernel=name) for batch in (8, 16) for name, ms in (("builtin", 111.0), ("mine", 222.0))
    ]
    shown = flat(cli("compare", *(save(Path(f"{day}.json"), day, cases) for day in (0, 1))))
    assert "cupy/mine" in shown and "333" not in shown.split(" by batch")[1].split("layer0 fwd")[0]


def test_a_kernel_far_under_the_copy_rate_is_not_held_by_bandwidth():
    run = made_up(0, [case(0, 1.0, flops=0, bytes=10**7)])
    assert [cause[:2] for cause in causes_of(*rows_in(with_rates(read_table(run))))] == [
        ("nothing that stands out", "1% of the copy rate")
    ]
