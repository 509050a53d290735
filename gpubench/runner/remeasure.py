"""Measures some of a result's cases again, with the same tiles and settings, in a fresh worker."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpubench.errors import InputError, MachineError
from gpubench.ops import OPS
from gpubench.plugin import load_plugins
from gpubench.results import CaseResult, Run
from gpubench.runner.api import run
from gpubench.runner.doctor import find_devices
from gpubench.runner.progress import Progress
from gpubench.suite import Layer, Suite


def measure_again(result: Run, cases: Sequence[CaseResult], plugins: Sequence[Path], progress: Progress) -> Run:
    """A result names no code to run: the plugins that its cases need have to be given again."""
    load_plugins(plugins)
    layers = {}
    for case in cases:
        if case.op not in OPS:
            raise InputError(f"--confirm: {case.layer} uses the op '{case.op}'; name its file with --plugin")
        op = OPS[case.op].model_validate(case.shape)
        layers[case.work] = Layer(case.layer, op, (case.batch,), (case.dtype,), (case.pass_,), {}, {})
    label = "cpu"
    if result.device.kind == "cuda":
        alike = [device for device in find_devices() if device.name == result.device.name]
        label = min(alike, key=lambda device: device.uuid != result.device.uuid).label if alike else "cuda"
    with tempfile.TemporaryDirectory() as folder:
        again = run(
            Suite(result.suite.name, str(result.path), tuple(layers.values())),
            progress=progress,
            device=label,
            backends=sorted({case.backend for case in cases}),
            kernels=sorted({case.kernel for case in cases}),
            plugins=plugins,
            tiles_from=result.path,
            flush=any(case.timing and case.timing.flush for case in cases),
            samples=result.settings.get("samples"),
            out=Path(folder, "again.json"),
        )
    if again.device.name != result.device.name:
        raise MachineError(
            f"--confirm: the result is from {result.device.name}, but this machine has {again.device.name}"
        )
    wanted = {(case.work, case.backend, case.kernel) for case in cases}
    again.cases = [case for case in again.cases if (case.work, case.backend, case.kernel) in wanted]
    return again
