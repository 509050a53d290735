"""Holds `gpubench llm` to its targets: on a CPU beside transformers' own Qwen3-0.6B, and on a GPU beside its copy rate.

python -m benchmarks.llm [--device cuda] [--part own|vendor]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from gpubench.analysis.serving import answers
from gpubench.devices.memory import keep_freed_memory
from gpubench.results import Run, read_run
from gpubench.results.steps import leading, totals
from gpubench.results.table import read_table
from gpubench.suite.serving import decoding
from scripts.bundle_models import MODELS

_MODEL, _PROMPT, _GENERATE, _BATCHES = "qwen3-0.6b", 1024, 256, (1, 8)
_MOST_S, _WITHIN, _OF_COPY_RATE = 240, 0.2, 0.75


def command(*words: str) -> tuple[Run, float]:
    """Its result and its seconds, from empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        out, began = Path(folder, "result.json"), time.monotonic()
        environment = os.environ | {"GPUBENCH_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        subprocess.run(
            [sys.executable, "-m", "gpubench", "llm", *words, "--out", str(out)], env=environment, check=True
        )
        return read_run(out), time.monotonic() - began


def figures(run: Run) -> pd.DataFrame:
    assert run.serving is not None
    return answers(run.serving, totals(read_table(run))).set_index("batch")


def _median_ms(work: Callable[[], object], samples: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - began)

    return statistics.median([once() for _ in range(samples + 1)][1:])


def transformers_ms() -> dict[str, float]:
    """With random weights in float32, and the allocator set as gpubench's worker sets it."""
    import torch
    import transformers

    keep_freed_memory()
    config = transformers.AutoConfig.for_model(**MODELS[_MODEL].config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)

    def step(tokens: Any, cache: Any = None) -> Any:
        return model(tokens, past_key_values=cache, logits_to_keep=1).past_key_values

    tokens = torch.randint(config.vocab_size, (1, _PROMPT + _GENERATE // 2))
    found, cache = {"first_token_ms": _median_ms(lambda: step(tokens[:, :_PROMPT]), 3)}, step(tokens[:, :-1])
    for batch, before in zip(_BATCHES, (1, *_BATCHES), strict=False):
        cache.batch_repeat_interleave(batch // before)
        new = tokens[:, -1:].repeat(batch, 1)
        found[f"token_ms at batch {batch}"] = _median_ms(lambda new=new: step(new, cache).crop(-1), 9)  # type: ignore[misc]
    return found


def own_command() -> bool:
    run, seconds = command(_MODEL, "--device", "cpu")
    print(f"the whole command: {seconds:.0f} s; the target is {_MOST_S}")
    return seconds <= _MOST_S and bool(figures(run)["measured"].all())


def beside_transformers() -> bool:
    batches = [word for batch in _BATCHES for word in ("--batch", str(batch))]
    run, seconds = command(_MODEL, "--device", "cpu", "--vendor-only", *batches)
    frame = figures(run)
    ours = {f"token_ms at batch {batch}": frame["token_ms"][batch] for batch in _BATCHES}
    ours["first_token_ms"], theirs = frame["first_token_ms"].iloc[0], transformers_ms()
    for name, ms in theirs.items():
        print(f"{name}: {ours[name]:,.0f} on the torch backend, {ms:,.0f} in transformers; {ours[name] / ms:.2f}x")
    print(f"with --vendor-only the command took {seconds:.0f} s")
    return all(abs(ours[name] / ms - 1) <= _WITHIN for name, ms in theirs.items())


def beside_the_copy_rate(device: str) -> bool:
    run, _ = command("llama-3.1-8b", "--device", device, "--batch", "8")
    step = next(total for total in leading(totals(read_table(run))) if total.step == decoding(8))
    share = float((step.cases["bytes"] * step.cases["weight"]).sum() / step.ms / 1e6 / run.ceilings["copy"])
    print(f"a token at batch 8 moves its bytes at {share:.2f} of the copy rate; the target is {_OF_COPY_RATE}")
    return share >= _OF_COPY_RATE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--part", choices=["own", "vendor"], help="on a CPU, only one of its two targets")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        return int(not beside_the_copy_rate(arguments.device))
    parts = {"own": own_command, "vendor": beside_transformers}
    met = [part() for name, part in parts.items() if arguments.part in (None, name)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
