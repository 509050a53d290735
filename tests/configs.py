"""Tiny Hugging Face configs of language models."""

import json
from pathlib import Path

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK = LLAMA | {
    **{"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24, "first_k_dense_replace": 1},
    **{"n_routed_experts": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return Path("config.json")
