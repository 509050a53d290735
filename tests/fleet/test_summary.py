import json
from pathlib import Path

import numpy as np
from msgspec import structs

from gpubench.results import write_run
from tests.runs import made_up, save

QUICK = ("--layer", "matmul", "--no-tune", "--samples", 3)


def fleet(count, slow):
    noise = np.random.default_rng(0).normal(1, 0.01, (count, 20))
    for number, times in enumerate(noise * np.arange(1, 21)):
        device, times = "Card B" if number % 4 == 3 else "Card A", times * slow.get(number, 1)
        save(
            Path(f"f/{number}.json"),
            0,
            list(times / (2 if device == "Card B" else 1)),
            device=device,
            machine={"name": f"node{number}"},
        )


def test_many_results_give_one_screen_that_names_the_slow_cards(cli):
    fleet(200, {17: 1.12, 43: np.repeat([1.2, 1], [4, 16])})
    shown = cli("compare", "f").stdout
    assert len(shown.splitlines()) <= 24 and "node17" in shown and "2.00x" in shown
    rows = json.loads(cli("compare", "f", "--format", "json").stdout)
    assert {row["name"]: row["verdict"] for row in rows if row["verdict"] != "typical"} == {
        "node17": "slow",
        "node43": "slow in part",
    }


def test_a_few_like_devices_are_compared_in_full_and_the_slow_one_is_named(cli):
    fleet(3, {0: 1.3})
    shown = cli("compare", "f").stdout
    assert "layer19" in shown and "node0" in shown.split("outliers among like devices")[1]
    assert "No outlier" in cli("compare", "f/1.json", "f/2.json").stdout


def test_one_model_in_two_sizes_is_two_kinds(cli):
    for units in (1, 2):
        run = made_up(units, [8 / units] * 3)
        run.device = structs.replace(run.device, units=units)
        write_run(run, Path(f"{units}.json"))
    assert "outlier" not in cli("compare", "1.json", "2.json").stdout


def test_device_all_without_a_gpu_runs_the_cpu_once(cli):
    done = cli("run", "smoke", "--device", "all", *QUICK, CUDA_VISIBLE_DEVICES="")
    assert "CPU results" in done.stdout and len(list(Path("results").rglob("*.json"))) == 1
    assert "--cluster" in cli("run", "smoke", "--stall", 5, code=2).stderr
