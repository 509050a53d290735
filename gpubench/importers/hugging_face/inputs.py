"""Makes the inputs of one step of a model from its config."""

import inspect
from typing import Any

import torch
from transformers import cache_utils

from gpubench.errors import Refusal
from gpubench.importers.hugging_face.building import Built
from gpubench.importers.hugging_face.step import Step

_USUAL_STEPS = 1024
_USUAL_SAMPLES = 160_000  # ten seconds of speech
_USUAL_SIDE = 224
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_LABELS_A_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification", "ForConditionalGeneration")

Inputs = dict[str, Any]


def inputs_of(built: Built, step: Step) -> Inputs:
    """The model's keywords, with the one whose first axis is the batch first. To decode, it runs the model once."""
    model, takes = built.model, inspect.signature(built.model.forward).parameters
    name = "input_ids" if built.has_idle_parts else model.main_input_name
    if step.last_logits and (built.config.is_encoder_decoder or name != "input_ids" or not model.can_generate()):
        raise Refusal(f"{type(model).__name__} is no decoder that generates text from a prompt")
    if name not in _MAKERS:
        raise Refusal(f"{type(model).__name__} takes {name}, which gpubench cannot make up; import model.py:build")
    inputs = {name: _MAKERS[name](built, step)}
    tokens: Any = inputs.get("input_ids")
    if "decoder_input_ids" in takes and built.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens = _tokens(built, step)
    elif getattr(built.config, "add_cross_attention", False) and "encoder_hidden_states" in takes:
        inputs["encoder_hidden_states"] = _reals(built, *tokens.shape, built.config.hidden_size)
    if "use_cache" in takes:
        inputs["use_cache"] = step.mode == "decode" or step.fills_cache
    if step.mode == "training" and "labels" in takes:
        inputs |= _labels(built, step, tokens)
    if step.last_logits:
        if "logits_to_keep" not in takes:
            raise Refusal(f"{type(model).__name__} cannot give the logits of its last token alone")
        inputs["logits_to_keep"] = 1
    return _after_a_prompt(built, inputs, takes) if step.mode == "decode" else inputs


def _reals(built: Built, *shape: int) -> Any:
    return torch.rand(shape, dtype=built.model.dtype, device="meta")


def _tokens(built: Built, step: Step) -> Any:
    config = built.config
    stated = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    most = _table_positions(built.model, stated) if stated else None
    if most and (step.length or 0) > most:
        option = "--prompt and --generate" if step.last_logits else "--steps"
        raise Refusal(f"{option}: the model has only {most} positions")
    length = step.length or min(most or _USUAL_STEPS, _USUAL_STEPS)
    token = 2 if getattr(config, "pad_token_id", None) == 1 else 1  # any but padding, which a model would mask
    return torch.full((step.batch, length), token, device="meta")


def _table_positions(model: Any, stated: int) -> int | None:
    """How many positions the model has, if they are the rows of a table. Some tables start past their padding."""
    for name, part in model.named_modules():
        is_table = isinstance(part, torch.nn.Embedding) and ("pos" in name or name.endswith("wpe"))
        if is_table and stated <= part.num_embeddings <= stated + 2:
            return stated if part.padding_idx is None else min(stated, part.num_embeddings - part.padding_idx - 1)
    return None


def _require_no_length(built: Built, step: Step) -> None:
    if step.length and not built.config.is_encoder_decoder:
        raise Refusal("--steps: this model's steps follow from the size of its input, which its config gives")


def _pixels(built: Built, step: Step) -> Any:
    _require_no_length(built, step)
    config = getattr(built.config, "vision_config", None) or built.config
    side = getattr(config, "image_size", None) or _USUAL_SIDE
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = side if isinstance(side, list | tuple) else (side, side)
    return _reals(built, step.batch, *frames, getattr(config, "num_channels", 3), *sides)


def _sound(built: Built, step: Step) -> Any:
    """A waveform, or for a model of spectrograms one of those."""
    config = built.config
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
        _require_no_length(built, step)
        return _reals(built, step.batch, config.max_length, config.num_mel_bins)
    is_codec = hasattr(config, "audio_channels") or hasattr(config, "n_codebooks")
    channels = [getattr(config, "audio_channels", 1)] if is_codec else []
    samples = _USUAL_SAMPLES if config.is_encoder_decoder else step.length or _USUAL_SAMPLES
    return _reals(built, step.batch, *channels, samples)


def _frames(built: Built, step: Step) -> Any:
    config = built.config
    # A clip of fixed length, which the encoder's convolutions halve.
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        _require_no_length(built, step)
        return _reals(built, step.batch, config.num_mel_bins, 2 * config.max_source_positions)
    names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    parts = (config, getattr(config, "encoder_config", None))
    width = next((getattr(part, name) for part in parts for name in names if hasattr(part, name)), None)
    if not width:
        raise Refusal("the config does not say how wide its input_features are; import model.py:build")
    return _reals(built, step.batch, step.length or _USUAL_STEPS, width)


_MAKERS = {"input_ids": _tokens, "pixel_values": _pixels, "input_values": _sound, "input_features": _frames}


def _labels(built: Built, step: Step, tokens: Any) -> Inputs:
    """For a head whose loss is a cross-entropy. Any other model's backward pass starts from its outputs."""
    name = type(built.model).__name__
    if name.endswith(_LABELS_A_TOKEN) and tokens is not None:
        return {"labels": tokens.clone()}
    if name.endswith("Classification") and "Frame" not in name and built.model.config.num_labels > 1:
        return {"labels": torch.zeros(step.batch, dtype=torch.long, device="meta")}
    return {}


def _after_a_prompt(built: Built, inputs: Inputs, takes: Any) -> Inputs:
    """The last token, with the cache of those before it."""
    model, name = built.model, next((name for name in _CACHE_NAMES if name in takes), None)
    key = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    is_encoder = getattr(built.config, "is_decoder", True) is False and not built.config.is_encoder_decoder
    if not name or key not in inputs or (is_encoder and not any(map(_is_causal, model.modules()))):
        raise Refusal(f"--mode: {type(model).__name__} does not decode")
    tokens, cache = inputs[key], _unwindowed_cache(built.config)
    if tokens.shape[1] > 1:
        with torch.no_grad():
            before = model(**inputs | {key: tokens[:, :-1], name: cache})
        cache = before.get(name)
        if cache is None:
            raise Refusal(f"--mode: {type(model).__name__} does not decode with a cache")
        if "encoder_last_hidden_state" in before:
            inputs = {"use_cache": True, "encoder_outputs": (before.encoder_last_hidden_state,)}
    return {key: tokens[:, -1:]} | {other: one for other, one in inputs.items() if other != key} | {name: cache}


def _is_causal(module: Any) -> bool:
    return getattr(module, "is_causal", False) is True


def cache_windows(built: Built) -> dict[str, int]:
    """For each module whose cache drops old keys, the most that it holds."""
    layers = [] if built.config.is_encoder_decoder else cache_utils.DynamicCache(config=built.config).layers
    windows = {at: layer.sliding_window for at, layer in enumerate(layers) if hasattr(layer, "sliding_window")}
    places = {name: getattr(module, "layer_idx", None) for name, module in built.model.named_modules()}
    return {name: windows[at] for name, at in places.items() if at in windows}


def _unwindowed_cache(config: Any) -> Any:
    """A cache that drops old keys would hide the model's windows from its masks. None leaves the model its own."""
    if config.is_encoder_decoder:
        return None
    cache = cache_utils.DynamicCache(config=config)
    windowed = [at for at, layer in enumerate(cache.layers) if type(layer) is cache_utils.DynamicSlidingWindowLayer]
    for at in windowed:
        cache.layers[at] = cache_utils.DynamicLayer()
    return cache if windowed else None
