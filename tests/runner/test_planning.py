from types import SimpleNamespace

import numpy as np
import pytest

from gpubench.backends import Kernel, kernel_for
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.tiles import TileTable
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Matmul
from gpubench.sources import source_digest, with_imports
from gpubench.suite import Selection, expand, load_suite
from gpubench.worker import Job, planning
from gpubench.worker.requests import MakePlan

INFO = DeviceInfo(
    kind="cuda",
    name="any",
    architecture="sm_90",
    units=132,
    shared_bytes_per_unit=233472,
    threads_per_unit=2048,
    shared_bytes_per_block=232448,
)
GPU = SimpleNamespace(info=INFO, shares_host_memory=False, free_bytes=lambda: 80e9)
ENTRIES = [entry for entry in expand(load_suite("alexnet")) if entry.tile]


@pytest.fixture(autouse=True)
def plenty_of_host_memory(monkeypatch):
    monkeypatch.setattr(planning, "free_host_bytes", lambda: 80e9)


def planned(entry, tile=None, ranges=None):
    kernel = SimtProduct(entry.case, INFO)
    return kernel, planning.plan(
        kernel, GPU, MakePlan(Job(entry.case, "cupy"), entry.tile if tile is None else tile, ranges or {})
    )


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: f"{entry.layer}-{entry.case.pass_}")
def test_a_run_starts_from_exactly_the_suites_tile(entry):
    _, plan = planned(entry)
    assert plan.start.items() >= entry.tile.items() and (plan.start_source, plan.notes) == ("suite", ())


def test_candidates_are_all_possible_and_range_beyond_the_suites_tile():
    kernel, plan = planned(ENTRIES[5])
    tiles = list(planning.candidates(kernel, plan).tiles)
    assert not any(map(kernel.impossible, tiles))
    assert max(tile["z"] for tile in tiles) >= 192 and max(tile["x"] * tile["y"] for tile in tiles) >= 128


def test_a_search_table_narrows_and_pins_and_keeps_every_listed_combination():
    kernel, plan = planned(ENTRIES[5], {}, {"x": [1, 8], "y": [4], "z": [30, 32, 64]})
    assert {(t["x"], t["y"], t["z"]) for t in planning.candidates(kernel, plan).tiles} == {
        (x, 4, z) for x in (1, 8) for z in (32, 64)
    }
    assert plan.start["y"] == 4


def test_an_impossible_tile_gives_way_to_the_default_and_says_why():
    _, plan = planned(ENTRIES[0], {"x": 4, "y": 6, "z": 32})
    assert plan.start == plan.default and "z must be a multiple of y" in plan.notes[0]


def test_a_default_that_a_plugin_rules_out_never_runs():
    class Dividing(Kernel):
        def space(self):
            return {"rows": [64, 32, 16, 8]}

        def impossible(self, tile):
            return "rows must divide m" if self.case.op.m % tile["rows"] else None

        def bind(self, tile, buffers):
            raise AssertionError("it is only planned")

    def plan(m):
        case = Case(Matmul(m=m, n=8, k=8), "forward")
        return planning.plan(Dividing(case, INFO), GPU, MakePlan(Job(case, "cupy")))

    assert plan(128).default == {"rows": 64} and plan(48).default == plan(48).start == {"rows": 16}
    assert plan(7).reason == "none of its tiles can run this case: rows must divide m"


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", "float32"), ("cupy", "float32"), ("cupy", "float16")])
def test_costing_a_space_as_arrays_agrees_with_costing_each_tile(cpu, backend, dtype):
    pytest.importorskip("numba" if backend == "cpu" else "cuda.core")
    impossible = 0
    for entry in expand(load_suite("alexnet"), Selection(layers=["conv2", "fc8"], dtypes=[dtype])):
        kernel = kernel_for(backend, entry.case, cpu.info if backend == "cpu" else INFO)
        tiles = TileTable.of(kernel.space(), most=300)
        costs = kernel.costs(tiles)
        assert np.isfinite(costs).any()
        np.testing.assert_allclose(costs, Kernel.costs(kernel, tiles))
        impossible += np.isinf(costs).sum()
    assert impossible


def test_unified_memory_must_hold_the_buffers_and_the_references_together():
    kernel = SimtProduct(ENTRIES[0].case, INFO)
    room = {"info": INFO, "free_bytes": lambda: 2 * kernel.case.memory_bytes}
    tile = kernel.default_tile({})
    assert planning.shortage(kernel, tile, SimpleNamespace(shares_host_memory=False, **room)) is None
    assert "with its references" in planning.shortage(kernel, tile, SimpleNamespace(shares_host_memory=True, **room))


def test_a_slice_keeps_the_batch_and_is_a_valid_smaller_case(cpu):
    for entry in expand(load_suite("alexnet")):
        part, op = kernel_for("cpu", entry.case, cpu.info).trial_case(), entry.case.op
        assert part.op.batch == op.batch and type(op).model_validate(part.shape) == part.op
        assert part.flops < entry.case.flops / 3 or entry.case.flops < 5e9


def test_a_plugins_sources_are_the_users_modules_that_it_imports_wherever_it_does(tmp_path, monkeypatch):
    files = {
        "plug.py": "import numpy, os, gpubench.plugin\nimport helper\ndef bind():\n    from tools.deep import late",
        "helper.py": "",
        "unused.py": "",
        "tools/__init__.py": "",
        "tools/deep.py": "from . import sibling",
        "tools/sibling.py": "import helper",
    }
    (tmp_path / "tools").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert with_imports([tmp_path / "plug.py"]) == {tmp_path / name for name in files if name != "unused.py"}


def test_editing_a_header_changes_the_fingerprint(tmp_path):
    (tmp_path / "core.cuh").write_text("// one")
    before = source_digest.__wrapped__(tmp_path)
    (tmp_path / "core.cuh").write_text("// two")
    assert source_digest.__wrapped__(tmp_path) != before


def test_a_builtin_kernels_fingerprint_covers_its_headers_and_its_lowering():
    pytest.importorskip("cuda.core")
    kernels = pytest.importorskip("gpubench.backends.cupy.kernels").KERNELS
    folders = {path.name for path in kernels["conv"](ENTRIES[0].case, INFO).sources()}
    assert folders == {"backends", "cuda", "cupy"}
