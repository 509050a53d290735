"""Builds a Hugging Face model's layers from its config.json, as the transformers library would run them."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpubench.errors import blaming
from gpubench.importers.found import Found
from gpubench.ops import OPS, Image, Input, Sequences, Vector
from gpubench.ops.fields import whole
from gpubench.suite.names import choose
from gpubench.suite.schema import Omission, validate

DEFAULT_STEPS = 1024
_FUNCTIONS = {name: name for name in ("gelu", "relu", "silu", "tanh")} | {"swish": "silu"}
_FUNCTIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class _Builder:
    """Adds layers, each taking what the one before gave unless it is given an input."""

    def __init__(self, config: dict[str, Any], mode: str, batch: int, steps: int | None) -> None:
        self.config, self.mode, self.batch, self._steps = config, mode, batch, steps
        self.found, self.repeat = Found(is_model=True), 1
        self.flowing: Input | None = None

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.config.get(key) is None else whole(self.config[key])
        if type(value) is not int or value < 1:
            raise ValueError(
                f"{key}: expected a whole number, got {value!r:.40}" if key in self.config else f"{key} is missing"
            )
        return value

    def function(self, key: str, default: str) -> str:
        with blaming(key):
            return _FUNCTIONS[choose("activation", self.config.get(key, default), _FUNCTIONS)]

    def context(self, most: int | None = None) -> int:
        """The tokens of a sequence. `most` is for a model whose positions are a table."""
        if most and (self._steps or 0) > most:
            raise ValueError(f"--steps: the model has only {most} positions")
        return self._steps or min(most or DEFAULT_STEPS, DEFAULT_STEPS)

    def add(self, name: str, kind: str, source: Input | None = None, tied: bool = False, **fields: Any) -> Any:
        with blaming(name):
            op = validate(OPS[kind], {"batch": self.batch, "input": source or self.flowing, **fields})
        self.found.add(name, op, self.repeat, None if self.mode == "training" else ("forward",))
        self.found.layers[-1], self.flowing = replace(self.found.layers[-1], tied=tied), op.output
        return op.output

    def embed(self, name: str, steps: int, vocabulary: int, units: int) -> Any:
        return self.add(name, "embedding", Sequences(steps=steps, vocabulary=vocabulary), units=units)

    def new_steps(self, context: int) -> int:
        return 1 if self.mode == "decode" else context

    def loss(self) -> None:
        if self.mode == "training":
            self.add("loss", "softmax_loss")

    def encoder_blocks(self, hidden: Any) -> None:
        """BERT's and ViT's, which differ only in where their norms come."""
        if self.mode == "decode":
            raise ValueError("--mode: an encoder does not decode")
        self.repeat = self.count("num_hidden_layers", 12)
        for name in ("query", "key", "value"):
            self.add(name, "dense", hidden, units=hidden.features, bias=self.config.get("qkv_bias", True))
        self.add("attention", "attention", heads=self.count("num_attention_heads", 12))
        self.add("output", "dense", units=hidden.features)
        self.feed_forward(
            hidden, self.count("intermediate_size", 3072), self.function("hidden_act", "gelu"), "layer_norm_eps"
        )

    def feed_forward(self, hidden: Any, units: int, function: str, eps_key: str) -> None:
        """With a block's two sums and two layer norms."""
        for _ in range(2):
            self.add("residual", "add", hidden)
            self.norm(eps_key)
        self.add("up", "dense", units=units)
        self.add("activation", "activation", function=function)
        self.add("down", "dense", units=hidden.features)
        self.repeat = 1

    def norm(self, eps_key: str) -> None:
        self.add("norm", "layer_norm", eps=self.config.get(eps_key, 1e-5))

    def pooler(self, width: int) -> None:
        self.add("pooler", "dense", Vector(features=width), units=width)
        self.add("pooler-tanh", "activation", function="tanh")


def _llama(b: _Builder) -> None:
    config, context, width, heads = b.config, b.context(), b.count("hidden_size"), b.count("num_attention_heads")
    key_heads, size, units = (
        b.count("num_key_value_heads", heads),
        b.count("head_dim", width // heads),
        b.count("intermediate_size"),
    )
    is_qwen, eps = config["model_type"] == "qwen2", config.get("rms_norm_eps", 1e-6)
    bias, mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    window = b.count("sliding_window") if config["model_type"] == "mistral" and config.get("sliding_window") else None
    if is_qwen and config.get("use_sliding_window"):
        raise ValueError("use_sliding_window: Qwen2's windows on only some blocks are not read")
    hidden = b.embed("embedding", b.new_steps(context), b.count("vocab_size"), width)
    b.repeat = b.count("num_hidden_layers")
    for _ in range(2):
        b.add("norm", "rms_norm", hidden, eps=eps)
    b.add("query", "dense", units=heads * size, bias=bias or is_qwen)
    queries = b.add("rotary-query", "rotary", heads=heads)
    for name in ("key-value", "value"):
        b.add(name, "dense", hidden, units=key_heads * size, bias=bias or is_qwen)
    b.add("rotary-key", "rotary", heads=key_heads)
    shape: dict[str, Any] = {
        "kv_heads": None if key_heads == heads else key_heads,
        "keys": context if b.mode == "decode" else None,
    }
    b.add(
        "attention",
        "attention",
        queries,
        heads=heads,
        causal=True,
        window=window if (window or context) < context else None,
        **shape,
    )
    b.add("output", "dense", units=width, bias=bias)
    for name in ("gate-up", "up"):
        b.add(name, "dense", hidden, units=units, bias=mlp_bias)
    b.add("activation", "activation", hidden.of(2 * units), function=b.function("hidden_act", "silu"), gated=True)
    b.add("down", "dense", units=width, bias=mlp_bias)
    for _ in range(2):
        b.add("residual", "add")
    b.repeat = 1
    b.add("norm", "rms_norm", eps=eps)
    b.add("head", "dense", tied=bool(config.get("tie_word_embeddings")), units=b.count("vocab_size"), bias=False)
    b.loss()


def _gpt2(b: _Builder) -> None:
    width, positions, vocabulary = b.count("n_embd", 768), b.count("n_positions", 1024), b.count("vocab_size", 50257)
    context = b.context(positions)
    b.embed("embedding", b.new_steps(context), vocabulary, width)
    hidden = b.embed("positions", b.new_steps(context), positions, width)
    b.add("residual", "add")
    b.repeat = b.count("n_layer", 12)
    b.add("qkv", "dense", units=3 * width)
    b.add(
        "attention",
        "attention",
        hidden,
        heads=b.count("n_head", 12),
        causal=True,
        keys=context if b.mode == "decode" else None,
    )
    b.add("output", "dense", units=width)
    b.feed_forward(
        hidden, b.count("n_inner", 4 * width), b.function("activation_function", "gelu_new"), "layer_norm_epsilon"
    )
    b.norm("layer_norm_epsilon")
    b.add("head", "dense", tied=b.config.get("tie_word_embeddings", True), units=vocabulary, bias=False)
    b.loss()


def _bert(b: _Builder) -> None:
    width, positions = b.count("hidden_size", 768), b.count("max_position_embeddings", 512)
    tables = {
        "embedding": b.count("vocab_size", 30522),
        "positions": positions,
        "segments": b.count("type_vocab_size", 2),
    }
    for name, vocabulary in tables.items():
        hidden = b.embed(name, b.context(positions), vocabulary, width)
    for _ in range(2):
        b.add("residual", "add")
    b.norm("layer_norm_eps")
    b.encoder_blocks(hidden)
    b.pooler(width)
    b.found.notes.append("This is the encoder with its pooler, and no task's head.")


def _vit(b: _Builder) -> None:
    width, side, patch = b.count("hidden_size", 768), b.count("image_size", 224), b.count("patch_size", 16)
    image, steps = Image(channels=b.count("num_channels", 3), height=side, width=side), (side // patch) ** 2 + 1
    b.add("patches", "conv", image, filters=width, kernel=patch, stride=patch)
    joined = Omission(what="joining the class token", bytes=8 * b.batch * steps * width, parameters=width)
    b.found.omissions[joined.what] = joined
    hidden = b.embed("positions", steps, steps, width)
    b.add("residual", "add")
    b.encoder_blocks(hidden)
    b.norm("layer_norm_eps")
    if labels := len(b.config.get("id2label") or ()) or b.config.get("num_labels"):
        b.add("classifier", "dense", Vector(features=width), units=labels)
        b.loss()
    else:
        b.pooler(width)


_FAMILIES: dict[str, Callable[[_Builder], None]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2"), _llama),
    "gpt2": _gpt2,
    "bert": _bert,
    "vit": _vit,
}


def read_config(text: str, mode: str | None, batch: int | None, steps: int | None) -> Found:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise ValueError(
            "it is JSON with no model_type, so not a Hugging Face config; for a result, use gpubench report"
        )
    if str(config["model_type"]) not in _FAMILIES:
        raise ValueError(
            f"model_type: {config['model_type']!r:.40} is not one of {', '.join(_FAMILIES)}; "
            "build the model in a Python function, and import that as model.py:build"
        )
    if steps and config["model_type"] == "vit":
        raise ValueError("--steps: a ViT's steps follow from its image")
    builder = _Builder(config, mode or "prefill", batch or 1, steps)
    _FAMILIES[config["model_type"]](builder)
    notes = builder.found.notes
    notes.append(f"The mode is {builder.mode}, at batch {builder.batch}; --mode, --batch and --steps change it.")
    if (stored := config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16"):
        notes.append(
            f"The suite is in float32. Its weights are published in {stored}: on a GPU, run it with --dtype {stored}."
        )
    if "quantization_config" in config:
        notes.append("The published model is quantised, which this suite is not.")
    return builder.found
