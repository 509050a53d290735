"""How much of real models an import covers, and how near their layers' step comes to the module's own time.

It needs the models extra. The models are built from their configs, with random weights, for inference.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gpubench
from gpubench.backends.torch.modules import load_model
from gpubench.cli.modules import suite_of_module
from gpubench.importers.found import Found
from gpubench.importers.fusion import fuse
from gpubench.importers.pytorch.tracer import trace

LEAST_COVERED, MOST_APART = 0.9, 0.1
Built = tuple[nn.Module, Any]


def _from_hub(name: str, kind: str = "AutoModel") -> Any:
    import transformers

    return getattr(transformers, kind).from_config(transformers.AutoConfig.from_pretrained(name)).eval()


def distilgpt2() -> Built:
    tokens = torch.zeros(2, 128, dtype=torch.long)
    return _from_hub("distilbert/distilgpt2", "AutoModelForCausalLM"), {"input_ids": tokens, "use_cache": False}


def dinov2() -> Built:
    return _from_hub("facebook/dinov2-small"), torch.rand(2, 3, 224, 224)


def whisper() -> Built:
    return _from_hub("openai/whisper-tiny").encoder, torch.rand(1, 80, 3000)


def resnet50() -> Built:
    return _from_hub("microsoft/resnet-50"), torch.rand(4, 3, 224, 224)


def llama() -> Built:
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, vocab_size=1000, **sizes))
    return model.eval(), {"input_ids": torch.zeros(1, 256, dtype=torch.long), "use_cache": False}


class _Level(nn.Module):
    """One level of a U-Net, with those below it."""

    def __init__(self, given: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = self._twice(given, width)
        self.below = depth and nn.Sequential(
            nn.MaxPool2d(2), _Level(width, 2 * width, depth - 1), nn.ConvTranspose2d(2 * width, width, 2, 2)
        )
        self.up = self._twice(2 * width, width)

    @staticmethod
    def _twice(given: int, width: int) -> nn.Module:
        parts = ((nn.Conv2d(count, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for count in (given, width))
        return nn.Sequential(*(layer for part in parts for layer in part))

    def forward(self, x: Any) -> Any:
        x = self.down(x)
        return self.up(torch.cat([x, self.below(x)], 1)) if self.below else x


def unet() -> Built:
    return _Level(3, 32, 2).eval(), torch.rand(2, 3, 128, 128)


def covered(source: str) -> float:
    """The share of the operators' time, in the second of two traces."""
    model = load_model(source)
    nodes, batch, *_ = [trace(model) for _ in range(2)][-1]
    fuse(nodes, batch, Found())
    return sum(node.seconds for node in nodes if node.op or node.is_absorbed) / sum(node.seconds for node in nodes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["distilgpt2", "dinov2", "whisper", "resnet50", "llama", "unet"])
    is_met = True
    for name in parser.parse_args().models:
        source = f"{__file__}:{name}"
        share = covered(source)
        with tempfile.TemporaryDirectory() as folder:
            run = gpubench.run(suite_of_module(source), vendor_only=True, device="cpu", out=Path(folder, "r.json"))
        layers, step = run.steps
        ratio = (layers.median_ms or 0) / (step.median_ms or 1)
        print(
            f"{name}: {share:.1%} covered; module {step.median_ms or 0:.0f} ms, its layers {ratio:.2f} of that",
            flush=True,
        )
        is_met &= share >= LEAST_COVERED and abs(ratio - 1) <= MOST_APART
    return int(not is_met)


if __name__ == "__main__":
    raise SystemExit(main())
