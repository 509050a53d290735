import pytest
from msgspec import structs

import gpubench
from gpubench.errors import InputError
from gpubench.results.steps import totals
from gpubench.results.table import read_table
from tests.runs import case, made_up, save


def test_each_case_gets_a_speedup_an_interval_and_a_verdict():
    wide = case(3, 0.9, samples_ms=[0.5, 0.7, 0.9, 0.9, 1.2, 1.4])
    frame = gpubench.compare(made_up(0, [2, 1, 1, 1]), made_up(1, [1, 2, 1.01, wide], "Card B"))
    assert list(frame["verdict"]) == ["faster", "slower", "same", "unclear"]
    assert list(frame["speedup"][:2]) == [2, 0.5] and frame["other_roofline"][0] == pytest.approx(0.1)
    assert ((frame["low"] < frame["speedup"]) & (frame["speedup"] < frame["high"])).all()


def test_cases_match_by_key_and_the_rest_are_listed_but_not_shared():
    hot = case(3, 0.5, timing={"method": "graph", "flush": False})
    other = [case(0, 1, layer="renamed"), case(1, None, status="wrong", reason="NaN"), hot, case(9, 1)]
    frame = gpubench.compare(made_up(0, [1, 1, 1, 1]), made_up(1, other))
    assert list(frame["verdict"]) == ["same", "failed", "unmatched", "unlike", "unmatched"]
    assert list(frame["shared"]) == [True, False, False, False, False] and frame["speedup"][1:].isna().all()


def test_a_cpu_stands_beside_a_gpus_best_backend():
    cpu = made_up(0, [case(0, 100, backend="cpu", timing={"method": "clock", "flush": False})])
    cpu.device = structs.replace(cpu.device, kind="cpu", name="Chip")
    (row,) = gpubench.compare(cpu, made_up(1, [case(0, 4), case(0, 2, backend="numba")])).to_dict("records")
    assert (row["speedup"], row["other_backend"], row["verdict"]) == (50, "numba", "faster")


def test_a_folder_pools_each_devices_runs_and_takes_their_noise(tmp_path):
    for day, ms in enumerate([1.0, 1.3, 0.8, 1.1]):
        save(tmp_path / f"a{day}.json", day, [ms])
        save(tmp_path / f"b{day}.json", day, [ms * 1.1], "Card B")
    (row,) = gpubench.compare(tmp_path).to_dict("records")
    assert (row["base"], row["other"], row["verdict"]) == ("Card A", "Card B", "unclear")
    with pytest.raises(InputError, match="two or more"):
        gpubench.compare(tmp_path / "a0.json")


def test_a_folder_counts_a_renamed_layer_once_and_forgets_a_removed_one(tmp_path):
    for device in ("Card A", "Card B"):
        save(tmp_path / f"{device}0.json", 0, [1, 2, 4], device)
        save(tmp_path / f"{device}1.json", 1, [case(0, 1, layer="renamed"), case(1, 2)], device)
        save(tmp_path / f"{device}2.json", 2, [case(1, 2)], device, settings={"layers": ["layer1"]})
    assert sorted(gpubench.compare(tmp_path)["layer"]) == ["layer1", "renamed"]


@pytest.mark.parametrize(("own", "step_ms"), [([], 10), ([6.0, 7.0], 13), ([20.0, 30.0], 50)])
def test_a_joint_backward_pass_counts_once_in_every_total(own, step_ms):
    passes = [{"pass": name} for name in ("coefficient", "gradient")]
    cases = [case(0, ms, **pass_) for ms, pass_ in zip(own, passes, strict=False)]
    cases += [case(0, 10.0, backend="torch", flags=["joint"], **pass_) for pass_ in passes]
    frame = gpubench.compare(made_up(0, cases), made_up(1, cases), best=True)
    assert totals(read_table(made_up(0, cases)))[0].sum_ms == (frame["base_ms"] * frame["repeat"]).sum() == step_ms
