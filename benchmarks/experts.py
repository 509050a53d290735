"""Times a mixture of experts: on a CPU beside transformers' own, and on an H100 beside vLLM's published times.

    python -m benchmarks.experts [--device cpu] [--tokens N]... [--tables FOLDER]

--tables is a folder with published_moe.csv. Its columns are device, precision, features, units, experts, active, tokens
and time_ms.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpubench
from benchmarks.peer import open_beside_pytorch, tuned
from gpubench.backends import kernel_for
from gpubench.devices import Device, open_device
from gpubench.measure.bench import Bench, Reference
from gpubench.ops import Moe

OVER_TRANSFORMERS, OF_PUBLISHED = 1.0, 0.9
QWEN3_30B = "features=2048 units=768 experts=128 active=8"
_IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
_MOST_BATCHED = 8  # tokens. batched_mm copies an expert's weights for each pair
_WEIGHTS = {"bfloat16": "", "fp8": "weights=fp8", "fp8_block": "weights=fp8_block", "w4a16_mxfp4": "weights=mxfp4"}
_ROUNDS, _ROUND_S, _SETTLE_S = 5, 0.25, 0.05

Line = tuple[str, bool | None]  # a figure, and whether it meets its target


def _in_turns_ms(rivals: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Medians over rounds, with a pause between rivals in which one's threads stop spinning."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for name, run in [*rivals.items()] * _ROUNDS:
        time.sleep(_SETTLE_S)
        own, end = [], time.perf_counter() + _ROUND_S
        while (began := time.perf_counter()) < end:
            run()
            own.append(1e3 * (time.perf_counter() - began))
        samples[name].append(statistics.median(own))
    return {name: statistics.median(each) for name, each in samples.items()}


def beside_transformers(device: Device, tokens: int) -> Line:
    """Both sides read the same memory. transformers gets the fastest of its implementations."""
    import torch
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    ((case, (result,)),) = tuned(f"moe batch={tokens} {QWEN3_30B}", device, backends=["cpu"])
    bound = Bench(device, kernel_for("cpu", case, device.info), Reference(case)).bind(result.tile or {})
    given = {name: torch.from_numpy(bound.arrays[name]) for name in case.tensors}
    experts, features, units = given["w_down"].shape
    config = Qwen3MoeConfig(hidden_size=features, moe_intermediate_size=units, num_experts=experts)
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.load_state_dict({"gate_up_proj": given["w_up"], "down_proj": given["w_down"]}, assign=True)
    routed = given["x"], given["choices"].long(), given["shares"]

    @torch.inference_mode()
    def theirs(implementation: str) -> torch.Tensor:
        config._experts_implementation = implementation
        return torch.as_tensor(module(*routed))

    torch.set_num_threads(device.info.units)
    rivals = {
        name: partial(theirs, name) for name in _IMPLEMENTATIONS if name != "batched_mm" or tokens <= _MOST_BATCHED
    }
    for run in rivals.values():
        torch.testing.assert_close(run(), given["y"], rtol=1e-4, atol=1e-4)
    times = _in_turns_ms({"cpu": partial(bound.timer.launch, None), **rivals})
    own, others = times.pop("cpu"), ", ".join(f"{name} {ms:.1f}" for name, ms in times.items())
    speed = min(times.values()) / own
    return f"{tokens} tokens: {own:.1f} ms; transformers {others}; {speed:.2f}x its best", speed >= OVER_TRANSFORMERS


def layer_of(row: dict[str, str]) -> str:
    sizes = " ".join(f"{name}={row[name]}" for name in ("features", "units", "experts", "active"))
    return f"moe batch={row['tokens']} {sizes} dtype=bfloat16 {_WEIGHTS[row['precision']]}".strip()


def beside_published(device: Device, rows: list[dict[str, str]]) -> Iterator[Line]:
    """A time is compared only with one that was published for the very same model of GPU."""
    own = [row for row in rows if row["device"] == device.info.name]
    if not own:
        cards = " or ".join(sorted({row["device"] for row in rows})) or "the GPU of published_moe.csv (--tables)"
        yield f"against vLLM's published times: not measured, since that needs {cards}", None
    for row in own:
        with tempfile.TemporaryDirectory() as folder:
            run = gpubench.run(layer_of(row), device=device.info.label, backends=["triton"], out=Path(folder, "r.json"))
        (result,) = run.cases
        if result.status != "ok" or not result.median_ms:
            yield f"{layer_of(row)}: {result.status}: {result.reason}", False
            continue
        op = Moe(**result.shape)
        # vLLM's tokens are spread perfectly. Ours choose at random, and must not gain by leaving some experts unread.
        even_ms = result.median_ms * min(op.experts, op.pairs) / op.chosen
        speed, times = float(row["time_ms"]) / even_ms, f"{result.median_ms:.4f} ms ({even_ms:.4f} if spread perfectly)"
        yield f"{layer_of(row)}: {times}, vLLM {row['time_ms']}; {speed:.2f}x", speed >= OF_PUBLISHED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, action="append", help="by default 1 and 512, or all that are published")
    parser.add_argument("--tables", type=Path, default=os.environ.get("GPUBENCH_TEST_DATA"))
    arguments, missed = parser.parse_args(), False
    rows = list[dict[str, str]]()
    if arguments.tables:
        if not (path := next(arguments.tables.rglob("published_moe.csv"), None)):
            parser.error(f"--tables: there is no published_moe.csv in {arguments.tables}")
        rows = list(csv.DictReader(path.read_text().splitlines()))
    rows = [row for row in rows if not arguments.tokens or int(row["tokens"]) in arguments.tokens]
    device = open_device(arguments.device)

    def lines() -> Iterator[Line]:
        for tokens in arguments.tokens or (1, 512) if device.info.kind == "cpu" else ():
            yield beside_transformers(open_beside_pytorch("cpu"), tokens)
        yield from beside_published(device, rows)

    for text, is_met in lines():
        print(text if is_met is None else f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
        missed |= is_met is False
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
