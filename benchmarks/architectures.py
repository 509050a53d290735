"""Tiny random configs of transformers' architectures, and a count of their work that does not use the importer."""

import random
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

DECODERS = (
    "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj opt bloom falcon mpt "
    "olmo2 starcoder2 cohere mixtral qwen3_moe"
)
ENCODERS = "bert roberta distilbert albert electra deberta-v2 modernbert t5 bart"
VISION = "vit deit beit dinov2 swin convnext resnet mobilenet_v2 segformer"
AUDIO = "whisper wav2vec2 hubert wavlm audio-spectrogram-transformer"
FAMILIES = {"text": f"{DECODERS} {ENCODERS}".split(), "vision": VISION.split(), "audio": AUDIO.split()}
BATCH, STEPS, SAMPLES = 2, 24, 4000


class Work(NamedTuple):
    parameters: int
    flops: int  # of products, with no mask taken off
    pairs: int  # of a query and a key to which attention gave a share


def tiny_config(model_type: str) -> Any:
    chance = random.Random(model_type)
    heads, size, layers = chance.choice([2, 4]), chance.choice([8, 16]), 2 * chance.randint(1, 2)
    width, wide = heads * size, 8 * chance.randint(5, 12)
    sizes: dict[str, Any] = {
        **dict.fromkeys(("hidden_size", "embedding_size", "word_embed_proj_dim"), width),
        **dict.fromkeys(("num_attention_heads", "decoder_attention_heads"), heads),
        **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), layers),
        **dict.fromkeys(("intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff"), wide),
        **dict.fromkeys(("sliding_window", "window_size"), 7),
        **dict.fromkeys(("head_dim", "d_kv"), size),
        **dict.fromkeys(("num_experts", "num_local_experts"), 4),
        **{"num_key_value_heads": heads // chance.choice([1, 2]), "num_experts_per_tok": 2, "hidden_dim": wide},
        **{"moe_intermediate_size": 16, "rotary_dim": 4, "local_attention": 8, "vocab_size": 99, "image_size": 64},
        **{"num_conv_pos_embedding_groups": 2, "conv_dim": [8] * 7, "max_source_positions": 20, "max_length": 32},
        **{"attention_types": [[["global", "local"], layers // 2]], "pad_token_id": 0},
    }
    if model_type in ("swin", "convnext", "resnet", "segformer"):
        stages = {"depths": [2, 1, 1, 1], "hidden_sizes": [16, 32, 48, 64], "num_attention_heads": [1, 2, 2, 4]}
        sizes = stages | {"embed_dim": 12, "embedding_size": 8, "image_size": 128, "window_size": 4}
    kind = transformers.CONFIG_MAPPING[model_type]
    named = {kind.attribute_map.get(name, name): value for name, value in sizes.items()}
    config = kind(**{name: value for name, value in named.items() if name in kind().to_dict()})
    is_decoder = model_type in DECODERS.split()
    built = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING if is_decoder else transformers.MODEL_MAPPING)[kind]
    config.architectures = [built.__name__]
    return config


def example_inputs(model: Any) -> tuple[dict[str, Any], int | None]:
    """Keywords for the model, and the --steps that gives the same."""
    config, tokens = model.config, torch.randint(3, 90, (BATCH, STEPS))
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        return {"pixel_values": torch.rand(BATCH, 3, side, side)}, None
    if config.model_type == "audio-spectrogram-transformer":
        return {"input_values": torch.rand(BATCH, config.max_length, config.num_mel_bins)}, None
    if model.main_input_name == "input_values":
        return {"input_values": torch.rand(BATCH, SAMPLES)}, SAMPLES
    decoding = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        return {"input_features": torch.rand(BATCH, config.num_mel_bins, 40)} | decoding, STEPS
    return {"input_ids": tokens} | decoding, STEPS


class _Shares(TorchDispatchMode):
    pairs = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten._softmax.default and result.ndim > 2:
            self.pairs += int(result.count_nonzero())
        return result


def counted_work(config: Any) -> tuple[Work, int | None]:
    """By running it on the CPU with every product spelt out; and its --steps."""
    kind = getattr(transformers, config.architectures[0])
    model = kind._from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    inputs, steps = example_inputs(model.requires_grad_(False))
    with FlopCounterMode(display=False) as counter, _Shares() as shares:
        model(**inputs)
    return Work(sum(one.numel() for one in model.parameters()), counter.get_total_flops(), shares.pairs), steps
