"""Everything to run on a real GPU, with the Python at hand. Each step has a time limit, a log and a line of summary.

The first three steps share five minutes, and give the figures that matter most: whether the card is sound, and the
speed of each kind of kernel beside PyTorch's. The slower checks follow.

It imports only the standard library, so that it can say what an environment lacks.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

STEP_LIMIT_S = 470
BUDGET_S = 150
OPENING_S = 300
LEAST_RACE_S = 120  # however long the steps before it took
RACE_OVERHEAD_S = 15  # to start, and to sum up
GPUBENCH = (sys.executable, "-m", "gpubench")


class Skipped(Exception):
    """This machine lacks what the step needs."""


class Failed(Exception):
    pass


class StepRunner:
    """Runs one step's commands into its log, within its time limit."""

    def __init__(self, name: str, arguments: argparse.Namespace, elapsed_s: float) -> None:
        self.arguments, self.out, self.name, self.elapsed_s = arguments, Path(arguments.out), name, elapsed_s
        self.log, self._deadline = self.out / f"{name}.log", time.monotonic() + arguments.limit
        self.log.write_text("")

    def command(self, *words: object, allowed: tuple[int, ...] = (0,)) -> int:
        with self.log.open("a") as log:
            print("$", shlex.join(map(str, words)), file=log, flush=True)
            process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log, start_new_session=True)
        try:
            code = process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise Failed(f"stopped at its limit of {self.arguments.limit:g} s; a rerun picks up its trials") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if code not in allowed:
            raise Failed(f"exit {code}: {self.last_lines()}")
        return code

    def last_lines(self, count: int = 1) -> str:
        return "\n    ".join(self.log.read_text(errors="replace").strip().splitlines()[-count:])

    def run_suite(self, *options: object, command: str = "run") -> dict:
        result = self.out / f"{self.name}.json"
        self.command(*GPUBENCH, command, self.arguments.suite, "--device", "cuda", "--out", result, *options)
        return dict(json.loads(result.read_text()))

    def effort(self) -> list[object]:
        return [
            "--budget",
            self.arguments.budget,
            *(["--trials", self.arguments.trials] if self.arguments.trials else []),
        ]

    def tiles(self) -> list[object]:
        """The tuned run's, if it has been made."""
        return ["--tiles-from", self.out / "run.json"] if (self.out / "run.json").exists() else ["--no-tune"]


def tool(name: str) -> str:
    if found := shutil.which(name) or shutil.which(
        name, path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    ):
        return found
    raise Skipped(f"{name} is not installed; it comes with the CUDA toolkit")


def totals(run: dict) -> str:
    parts = defaultdict(list)
    for case in run["cases"]:
        parts[f"{case['backend']} {case['dtype']}"].append(case)

    def total(cases: list[dict]) -> str:
        statuses = ", ".join(f"{count} {status}" for status, count in Counter(c["status"] for c in cases).items())
        return f"{statuses}, {sum((case['median_ms'] or 0) * case['repeat'] for case in cases):.3f} ms"

    return "\n    ".join([run["device"]["name"], *(f"{name}: {total(cases)}" for name, cases in parts.items())])


def doctor(step: StepRunner) -> str:
    step.command(*GPUBENCH, "doctor", "--device", "cuda")
    return "every backend compiles, launches and passes"


def _race(step: StepRunner, seconds: float, *options: object) -> str:
    python, summary = step.arguments.torch_python or sys.executable, step.out / "race.txt"
    summary.unlink(missing_ok=True)
    seconds = max(min(seconds, step.arguments.limit) - RACE_OVERHEAD_S, 0)
    options += "--device", "cuda", "--seconds", f"{seconds:.0f}", "--out", step.out / "race.jsonl", "--summary", summary
    options += ("--tiles", step.arguments.trials) if step.arguments.trials else ()
    code = step.command(python, "-m", "benchmarks.race", step.arguments.race_suite, *options, allowed=(0, 1))
    lines = summary.read_text().strip().replace("\n", "\n    ") if summary.exists() else step.last_lines()
    if code:
        raise Failed(f"a kernel failed or a target was missed\n    {lines}")
    return lines


def race(step: StepRunner) -> str:
    return _race(step, max(OPENING_S - step.elapsed_s, LEAST_RACE_S))


def race_rest(step: StepRunner) -> str:
    return _race(step, step.arguments.limit, "--resume")


def tests(step: StepRunner) -> str:
    if not find_spec("pytest"):
        raise Skipped("pytest is not installed; make .venv/.test installs it")
    workers = ["-n", "auto", "--maxprocesses", 8] if find_spec("xdist") else []
    chosen = shlex.split(step.arguments.tests)
    step.command(sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--require-gpu", *workers, *chosen)
    return step.last_lines()


def run(step: StepRunner) -> str:
    return totals(step.run_suite(*step.effort()))


def tensor_cores(step: StepRunner) -> str:
    dtypes = [word for dtype in ("tf32", "float16", "bfloat16") for word in ("--dtype", dtype)]
    backends = ["--backend", "cupy", *(["--backend", "triton"] if find_spec("triton") else [])]
    return totals(step.run_suite(*backends, *dtypes, *step.effort()))


def pytorch(step: StepRunner) -> str:
    python = step.arguments.torch_python or sys.executable
    if step.command(python, "-c", "import torch; assert torch.cuda.is_available()", allowed=(0, 1)):
        raise Skipped("there is no PyTorch that can use the GPU; make bench installs one in an environment of its own")
    summary = step.out / "pytorch.txt"
    summary.unlink(missing_ok=True)
    options = "--device", "cuda", "--summary", summary, *step.effort()
    code = step.command(python, "-m", "benchmarks.vendor", step.arguments.suite, *options, allowed=(0, 1))
    lines = summary.read_text().strip().replace("\n", "\n    ") if summary.exists() else step.last_lines()
    if code:
        raise Failed(f"a case failed or a target was missed\n    {lines}")
    return lines


def health(step: StepRunner) -> str:
    options = "--device", "cuda", "--seconds", step.arguments.seconds, "--out", step.out / "health.json"
    code = step.command(*GPUBENCH, "health", *options, allowed=(0, 1))
    page = "".join(step.log.read_text(errors="replace").rpartition("health of ")[1:]).strip().replace("\n", "\n    ")
    if code:
        raise Failed(page)
    return page


def energy(step: StepRunner) -> str:
    cases = step.run_suite("--backend", "cupy", "--pass", "forward", "--energy", *step.tiles())["cases"]
    if not (joules := [case["energy_j"] for case in cases if case["energy_j"] is not None]):
        raise Skipped("this GPU's energy counter cannot be read")
    return f"{sum(joules):.4g} J for {len(joules)} of {len(cases)} forward passes"


def ncu(step: StepRunner) -> str:
    """Runs the very command that `gpubench profile` prints."""
    profiler = tool("ncu")
    step.run_suite("--backend", "cupy", *step.tiles(), command="profile")
    printed = [line for line in step.log.read_text().splitlines() if line.startswith("  ncu ")]
    if not printed:
        raise Failed("gpubench profile printed no ncu command")
    words, report = shlex.split(printed[-1]), step.out / "ncu.ncu-rep"
    words[words.index("-o") + 1] = str(report.with_suffix(""))
    report.unlink(missing_ok=True)
    step.command(profiler, *words[1:])
    if not report.exists():
        raise Failed(f"it wrote no report: {step.last_lines()}")
    return f"wrote {report}"


def sanitizer(step: StepRunner) -> str:
    """On a small suite, since kernels run up to a hundred times slower under it."""
    checker = tool("compute-sanitizer"), "--target-processes", "all", "--error-exitcode", 9
    target = (
        *GPUBENCH,
        "verify",
        step.arguments.small_suite,
        "--device",
        "cuda",
        "--dtype",
        "float32",
        "--dtype",
        "half",
    )
    for name in ("memcheck", "racecheck"):
        step.command(*checker, "--tool", name, *target)
    return "memcheck and racecheck found nothing"


STEPS: dict[str, Callable[[StepRunner], str]] = {
    function.__name__.replace("_", "-"): function
    for function in (doctor, health, race, run, tests, race_rest, tensor_cores, pytorch, energy, ncu, sanitizer)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}; by default all")
    parser.add_argument("--suite", default="alexnet")
    parser.add_argument("--small-suite", default="smoke", help="for the sanitizer")
    parser.add_argument("--race-suite", default=str(Path(__file__).with_name("race.toml")))
    parser.add_argument("--out", default=os.environ.get("OUT", "results/gpu-check"), help="for results and logs")
    parser.add_argument("--budget", type=float, default=BUDGET_S, help="seconds of tuning in a step")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--seconds", type=float, default=10, help="of health's sustained product")
    parser.add_argument("--limit", type=float, default=STEP_LIMIT_S, help="seconds that a step may take")
    parser.add_argument("--tests", default="", help="more arguments for pytest")
    parser.add_argument("--torch-python", help="the Python that has PyTorch, if not this one")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"unknown step '{unknown[0]}'; choose from {', '.join(STEPS)}")
    if missing := [name for name in ("numba", "pandas", "psutil", "pydantic", "xxhash") if not find_spec(name)]:
        print(f"{sys.executable} lacks {', '.join(missing)}. Run make run first, which sets up .venv.", file=sys.stderr)
        return 3
    Path(arguments.out).mkdir(parents=True, exist_ok=True)
    outcomes, opened = {}, time.monotonic()
    for name in arguments.steps or STEPS:
        step, began = StepRunner(name, arguments, time.monotonic() - opened), time.monotonic()
        print(f"{name}: running, into {step.log}", flush=True)
        try:
            outcomes[name], detail = "ok", STEPS[name](step)
        except Skipped as reason:
            outcomes[name], detail = "skipped", str(reason)
        except (Failed, OSError) as reason:
            outcomes[name], detail = "FAILED", str(reason)
        print(f"  {outcomes[name]} after {time.monotonic() - began:.0f} s: {detail}", flush=True)
    print("Summary:", ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items()))
    return int("FAILED" in outcomes.values())


if __name__ == "__main__":
    raise SystemExit(main())
