"""Rewrites the shapes that gpubench bundles in gpubench/llm/models. It needs the models extra.

    python -m scripts.bundle_models [NAME]...

A model's sizes are those in the config.json that its publisher gives with it. Only a model whose work on a token
depends on its place through attention alone can be bundled, since its shapes are stretched to other lengths.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpubench.llm import shapes

FOLDER = Path(shapes.__file__).parent / "models"
# Longer than every window, and a factor of no other size.
PROMPT, GENERATE = 1009, 2


class Model(NamedTuple):
    repository: str  # on Hugging Face
    publisher: str
    config: dict[str, Any]


def _decoder(kind: str, layers: int, width: int, units: int, heads: tuple[int, int], vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": kind,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": units,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-6 if kind.startswith(("qwen", "deepseek")) else 1e-5,
    }


def _qwen(name: str, kind: str, layers: int, width: int, units: int, heads: tuple[int, int], **more: Any) -> Model:
    config = _decoder(kind, layers, width, units, heads, 151_936) | {"head_dim": 128} | more
    return Model(f"Qwen/{name}", "Alibaba's Qwen team", config)


_GPT_OSS = _decoder("gpt_oss", 24, 2880, 2880, (64, 8), 201_088) | {
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn"]},
}
_DEEPSEEK = _decoder("deepseek_v3", 61, 7168, 18_432, (128, 128), 129_280) | {
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048},
    **{"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_MIXTRAL = _decoder("mixtral", 32, 4096, 14_336, (32, 8), 32_000) | {"num_local_experts": 8, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "qwen3-0.6b": _qwen("Qwen3-0.6B", "qwen3", 28, 1024, 3072, (16, 8), tie_word_embeddings=True),
    "qwen3-8b": _qwen("Qwen3-8B", "qwen3", 36, 4096, 12_288, (32, 8)),
    "qwen3-32b": _qwen("Qwen3-32B", "qwen3", 64, 5120, 25_600, (64, 8)),
    "qwen3-30b-a3b": _qwen("Qwen3-30B-A3B", "qwen3_moe", 48, 2048, 6144, (32, 4), **_EXPERTS),
    "llama-3.1-8b": Model("meta-llama/Llama-3.1-8B", "Meta", _decoder("llama", 32, 4096, 14_336, (32, 8), 128_256)),
    "llama-3.1-70b": Model("meta-llama/Llama-3.1-70B", "Meta", _decoder("llama", 80, 8192, 28_672, (64, 8), 128_256)),
    "mixtral-8x7b": Model("mistralai/Mixtral-8x7B-v0.1", "Mistral AI", _MIXTRAL),
    "gpt-oss-20b": Model("openai/gpt-oss-20b", "OpenAI", _GPT_OSS),
    "deepseek-v3": Model("deepseek-ai/DeepSeek-V3", "DeepSeek", _DEEPSEEK),
}


def traced(model: Model, prompt: int, generate: int) -> shapes.Shapes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, model.repository.partition("/")[2], "config.json")
        path.parent.mkdir()
        path.write_text(json.dumps(model.config))
        return shapes.traced_shapes(path, prompt, generate)


def file_text(model: Model) -> str:
    """JSON with a line for each part."""
    credit = f"The sizes are those of {model.repository}, published by {model.publisher}."
    table = {"credit": credit} | msgspec.to_builtins(traced(model, PROMPT, GENERATE), enc_hook=shapes.encoded)

    def value(key: str) -> str:
        if key not in ("prefill", "decode"):
            return json.dumps(table[key])
        return "[\n" + ",\n".join(f"  {json.dumps(part)}" for part in table[key]) + "\n ]"

    return "{\n" + ",\n".join(f' "{key}": {value(key)}' for key in table) + "\n}\n"


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        (FOLDER / f"{name}.json").write_text(file_text(MODELS[name]))
        print(f"Wrote {name}.json", flush=True)
