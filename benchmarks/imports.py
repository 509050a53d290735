"""Whether imports conserve a model's work: real configs, training steps and tiny configs of many architectures.

It needs the models extra. The real configs are in --data, or GPUBENCH_TEST_DATA: configs/NAME/config.json, with
configs/answers.csv. Without them those two parts are skipped.
"""

import argparse
import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.architectures import BATCH, FAMILIES, counted_work, tiny_config
from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.importers.hugging_face.engine import SCANS
from gpubench.importers.saving import as_suite
from gpubench.ops import Attention
from gpubench.suite import Suite, expand

MOST_APART, MOST_S, MOST_BYTES = 0.01, 20, 2e9
LEAST_IN_LAYERS, LEAST_COVERED = 0.99, 32 / 40
LEAST_OF_A_CONFIG = 0.995  # in layers, unless it has one of the `SCANS`
ANSWERED_STEPS = 16


def _suite(source: Path, **options: Any) -> Suite:
    return as_suite(read_source(source, **options), source)[0]


def _product_flops(suite: Suite) -> tuple[int, int]:
    """Over the step: in its layers, with no mask taken off, as PyTorch counts them; and left out."""
    in_layers = 0
    for entry in (entry for entry in expand(suite) if entry.case.op.is_product):
        op, flops = entry.case.op, entry.weight * entry.case.flops
        in_layers += flops * op.steps * op.key_count // op.pairs if isinstance(op, Attention) else flops
    return in_layers, sum(one.flops for one in suite.omissions if one.products)


def configs(data: Path) -> bool:
    is_met = True
    for answer in csv.DictReader((data / "configs" / "answers.csv").read_text().splitlines()):
        name = answer.pop("model")
        try:
            suite = _suite(data / "configs" / name / "config.json", steps=ANSWERED_STEPS)
        except InputError as error:
            print(f"{name}: refused: {str(error).partition(': ')[2]}")
            is_met &= not answer["parameters"]
            continue
        parameters, dense, experts, batched = (int(count or 0) for count in answer.values())
        if name.startswith("Llama-4-Scout"):  # transformers runs all 16 experts as a batched product; 1 is active
            attention = 48 * 4 * ANSWERED_STEPS**2 * 5120
            batched = attention + (batched - attention) // 16
        in_layers, left_out = _product_flops(suite)
        ratio = (in_layers + left_out) / (dense + experts + batched or 1)
        verdict = "exact" if suite.parameters == parameters else f"NOT {parameters:,}"
        print(
            f"{name}: {suite.parameters:,} parameters, {verdict}; {ratio:.4f} of the FLOPs, "
            f"{in_layers / (in_layers + left_out):.2%} of them in layers",
            flush=True,
        )
        is_met &= suite.parameters == parameters and abs(ratio - 1) <= MOST_APART
        has_a_scan = any(one.what in SCANS for one in suite.omissions)
        is_met &= has_a_scan or in_layers >= LEAST_OF_A_CONFIG * (in_layers + left_out)
        is_met &= not any(one.is_unknown for one in suite.omissions)
    return is_met


def cost(data: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        words = ["import", data / "configs" / "DeepSeek-V3", "--out", Path(folder, "s.toml")]
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "gpubench", *map(str, words)], check=True, capture_output=True)
        seconds = time.monotonic() - began
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"importing DeepSeek-V3: {seconds:.1f} s and {peak / 1e9:.2f} GB")
    return seconds <= MOST_S and peak <= MOST_BYTES


class _Adapted(torch.nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = torch.nn.Linear(base.in_features, 4, False), torch.nn.Linear(4, base.out_features, False)

    def forward(self, x: Any) -> Any:
        return self.base(x) + self.up(self.down(x))


def _training(model: Any) -> tuple[Any, dict[str, Any]]:
    tokens = torch.randint(90, (BATCH, 24))
    return model.train(), {"input_ids": tokens, "labels": tokens, "use_cache": False}


def _llama() -> Any:
    return transformers.LlamaForCausalLM._from_config(tiny_config("llama"), attn_implementation="sdpa")


def lora() -> tuple[Any, dict[str, Any]]:
    model = _llama().requires_grad_(False)
    for attention in (block.self_attn for block in model.model.layers):
        attention.q_proj, attention.v_proj = _Adapted(attention.q_proj), _Adapted(attention.v_proj)
    return _training(model)


def frozen_backbone() -> tuple[Any, dict[str, Any]]:
    model = _llama()
    model.model.requires_grad_(False)
    return _training(model)


def checkpointing(is_reentrant: bool = False) -> tuple[Any, dict[str, Any]]:
    model = _llama()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return _training(model)


def reentrant_checkpointing() -> tuple[Any, dict[str, Any]]:
    return checkpointing(is_reentrant=True)


def training(_: Path | None) -> bool:
    """The counter has no formula for the CPU's fused attention, so it is given those of the GPU's."""
    aten, known = torch.ops.aten, FlopCounterMode(display=False).flop_registry
    fused = "_scaled_dot_product_flash_attention"
    is_met = True
    for build in (lora, frozen_backbone, checkpointing, reentrant_checkpointing):
        model, inputs = build()
        with FlopCounterMode(display=False) as counter:
            for end in ("", "_backward"):
                counter.flop_registry[getattr(aten, f"{fused}_for_cpu{end}")] = known[getattr(aten, fused + end)]
            model(**inputs).loss.backward()
        imported = sum(_product_flops(_suite(Path(f"{__file__}:{build.__name__}"))))
        print(f"{build.__name__}: {imported:,} FLOPs imported, {counter.get_total_flops():,} counted")
        is_met &= imported == counter.get_total_flops()
    return is_met


def judged(model_type: str) -> tuple[str | None, float]:
    """What is silently wrong with its import, if anything, and the share of its products' FLOPs that is in layers."""
    config = tiny_config(model_type)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        work, steps = counted_work(config)
        found = read_source(Path(folder), BATCH, steps=steps)
        suite = as_suite(found, Path("tiny.json"))[0]
    in_layers, left_out = _product_flops(suite)
    attentions = [(layer.repeat, layer.op) for layer in suite.layers if isinstance(layer.op, Attention)]
    pairs = sum(repeat * op.batch * op.heads * op.pairs for repeat, op in attentions)
    is_covered = pairs > work.pairs and any("tightest" in note for note in found.notes)
    faults = {
        f"{suite.parameters:,} parameters for {work.parameters:,}": suite.parameters != work.parameters,
        f"{in_layers + left_out:,} FLOPs for {work.flops:,}": in_layers + left_out != work.flops,
        f"{pairs:,} pairs in attention for {work.pairs:,}": pairs != work.pairs and not is_covered,
    }
    return "; ".join(text for text, is_wrong in faults.items() if is_wrong) or None, in_layers / work.flops


def architectures(_: Path | None) -> bool:
    model_types, wrong, covered = [name for family in FAMILIES.values() for name in family], 0, 0
    for model_type in model_types:
        try:
            fault, share = judged(model_type)
        except InputError as error:
            print(f"{model_type}: refused: {str(error).partition(': ')[2]}")
            continue
        print(f"{model_type}: {share:.1%} in layers{f'; WRONG: {fault}' if fault else ''}", flush=True)
        wrong, covered = wrong + bool(fault), covered + (share >= LEAST_IN_LAYERS and not fault)
    print(f"{len(model_types)} architectures: {wrong} silently wrong, {covered} with {LEAST_IN_LAYERS:.0%} in layers")
    return not wrong and covered >= LEAST_COVERED * len(model_types)


PARTS: dict[str, Callable[[Any], bool]] = {part.__name__: part for part in (cost, configs, training, architectures)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--data", type=Path, default=os.environ.get("GPUBENCH_TEST_DATA"))
    given, is_met = parser.parse_args(), True
    transformers.logging.set_verbosity_error()
    for name in given.parts:
        if name not in PARTS:
            parser.error(f"there is no part called {name}")
        if given.data or name not in ("cost", "configs"):
            is_met &= PARTS[name](given.data)
        else:
            print(f"{name}: skipped without --data")
    return int(not is_met)


if __name__ == "__main__":
    raise SystemExit(main())
