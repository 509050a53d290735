"""Measures some of a result's cases and steps again, with the same tiles and settings, in a fresh worker."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gpubench.errors import InputError, MachineError
from gpubench.ops import OPS
from gpubench.plugin import load_plugins
from gpubench.results import CaseResult, Run
from gpubench.results.format import MODULE
from gpubench.results.table import Key
from gpubench.runner.api import run
from gpubench.runner.doctor import find_devices
from gpubench.runner.progress import Progress
from gpubench.suite import Layer, Suite


def measure_again(result: Run, keys: Collection[Key], plugins: Sequence[Path], progress: Progress) -> list[Run]:
    """Measures the cases and steps with these keys again. A result names no code, so `plugins` must be given."""
    load_plugins(plugins)
    settings = {"progress": progress, "device": _same_device(result), "plugins": plugins}
    runs, jobs = [], {key.job for key in keys}
    if cases := [case for case in result.cases if Key.of(case) in keys]:
        layers = list({case.work: _layer([case]) for case in cases}.values())
        runs.append(again := _run(result, layers, cases, settings))
        again.cases = [case for case in again.cases if Key.of(case).job in jobs]
    for step in (key.columns for key in keys if key.is_step and key.backend != MODULE):
        own = step["backend"], "builtin", step["dtype"], step["batch"]
        cases = [
            c for c in result.cases if (c.backend, c.kernel, c.dtype, c.batch) == own and c.repeat and not c.variant_of
        ]
        by_layer = defaultdict(list)
        for case in cases:
            by_layer[case.layer].append(case)
        layers = [_layer(passes, passes[0].repeat) for passes in by_layer.values()]
        runs.append(again := _run(result, layers, cases, settings | {"step": True}))
        again.cases = []
    return runs


def _layer(passes: list[CaseResult], repeat: int = 1) -> Layer:
    case = passes[0]
    if case.op not in OPS:
        raise InputError(f"--confirm: {case.layer} uses the op '{case.op}'; name its file with --plugin")
    op, names = OPS[case.op].model_validate(case.shape), tuple(one.pass_ for one in passes)
    return Layer(case.layer, op, (case.batch,), (case.dtype,), names, {}, {}, repeat)


def _same_device(result: Run) -> str:
    if result.device.kind != "cuda":
        return "cpu"
    alike = [device for device in find_devices() if device.name == result.device.name]
    return min(alike, key=lambda device: device.uuid != result.device.uuid).label if alike else "cuda"


def _run(result: Run, layers: list[Layer], cases: list[CaseResult], settings: dict[str, Any]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        again = run(
            Suite(result.suite.name, str(result.path), tuple(layers)),
            backends=sorted({case.backend for case in cases}),
            kernels=sorted({case.kernel for case in cases}),
            tiles_from=result.path,
            flush=any(case.timing and case.timing.flush for case in cases),
            samples=result.settings.get("samples"),
            out=Path(folder, "again.json"),
            **settings,
        )
    if again.device.name != result.device.name:
        raise MachineError(
            f"--confirm: the result is from {result.device.name}, but this machine has {again.device.name}"
        )
    return again
