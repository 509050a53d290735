"""Has transformers build the model that a config names, without weights, downloads or a repository's own code."""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import huggingface_hub.constants
import torch
import transformers

from gpubench.errors import Refusal, suggest
from gpubench.importers.hugging_face.reader import Table
from gpubench.importers.pytorch.model import explaining
from gpubench.suite import limits
from gpubench.units import listing

# By the names that every config answers to, whatever its file calls them.
_SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "vocab_size", "hidden_sizes", "depths",
)  # fmt: skip
# How transformers should run a model, and not what it computes. Some of these name kernels to download.
_RUNNING = ("attn_implementation", "experts_implementation", "output_attentions", "return_dict", "torchscript")
_READ_HERE = ("auto_map", "quantization_config")


class Built(NamedTuple):
    model: Any
    config: Any  # of the text model, if there are others
    dtype: str
    has_idle_parts: bool  # it holds models of other media, which text does not reach
    notes: list[str]


@contextmanager
def offline() -> Iterator[None]:
    """And quiet, since transformers' advice is for those who run the model."""
    logger = logging.getLogger("transformers")
    with ExitStack() as undo:
        undo.enter_context(patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True))
        undo.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield


def build(table: Table) -> Built:
    """Its attention is spelt out, which every model can do, and which shows its mask, soft cap and sinks."""
    named, notes = _named_class(table), list[str]()
    whole = _config(table)
    kind, config = _matching(named, table, whole) if named else _usual_class(whole, table), whole
    text, own_table = getattr(whole, "text_config", None), table
    if isinstance(text, transformers.PreTrainedConfig):
        own_table = table.get("text_config") or table
        if "tie_word_embeddings" in table:
            text.tie_word_embeddings = table["tie_word_embeddings"]
        kind, config = _text_class(kind, text) or (kind, whole)
        notes.append("The config is of several media. This is its text model alone.")
    else:
        text = whole
    _require_sizes(text, own_table)
    stored = str(whole.dtype or text.dtype).removeprefix("torch.")
    is_quantised = "quantization_config" in table  # and so has 16-bit activations, if it names none
    dtype = stored if stored in ("float16", "bfloat16", "float32") else "bfloat16" if is_quantised else "float32"
    # In float16 some models look for overflow, which takes values. The work in bfloat16 is the same.
    traced_in = torch.float32 if dtype == "float32" else torch.bfloat16
    with explaining(f"building {kind.__name__}"), torch.device("meta"):
        model = kind._from_config(config, dtype=traced_in, attn_implementation="eager").to("meta")
    notes = [f"This is transformers' {kind.__name__}.", *notes, *_notes(text, own_table)]
    return Built(model, text, dtype, config is not text, notes)


def _named_class(table: Table) -> Any:
    """The one in `architectures`, if there is one. A repository's own code is refused unless transformers has it."""
    names, code, kind = table.get("architectures") or [], table.get("auto_map") or {}, table["model_type"]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise Refusal(f"architectures: expected a list of class names, got {names!r:.60}")
    if not isinstance(code, dict):
        raise Refusal(f"auto_map: expected a table of classes, got {code!r:.60}")
    own = [str(place) for auto, place in code.items() if auto.startswith("AutoModel")]
    is_known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    theirs = [place.rpartition(".")[2] for place in own]
    wanted = [name for name in names[:1] if name in theirs] or theirs
    if (code and not is_known) or not all(map(_model_class, wanted)):
        raise Refusal(
            f"auto_map: {kind!r:.40} is defined by its repository's own code ({listing(own or list(code))}), which "
            "gpubench never runs. If you trust it, build the model in a function, and import model.py:build"
        )
    if not is_known:
        advice = suggest(kind, transformers.CONFIG_MAPPING.keys())
        raise Refusal(f"model_type: transformers {transformers.__version__} has no {kind!r:.40}; {advice}")
    if names and not _model_class(names[0]):
        raise Refusal(f"architectures: transformers {transformers.__version__} has no model {names[0]!r:.60}")
    return _model_class(names[0]) if names else None


def _model_class(name: str) -> Any:
    with explaining(f"loading {name}"):
        kind = getattr(transformers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _config(table: Table) -> Any:
    """transformers mends some configs only as it reads their files, so it gets one, in a folder with nothing else."""
    with tempfile.TemporaryDirectory() as folder, explaining("reading it"):
        Path(folder, "config.json").write_text(json.dumps(_plain(table)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    # In training these would skip layers, or blank steps, by chance.
    for name, value in vars(config).items():
        if name.endswith(("layerdrop", "apply_spec_augment")):
            setattr(config, name, type(value)(0) if value else value)
    if config.model_type != table["model_type"] and vars(config).get("head_dim", 0) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads  # as the file's own family would have it
    return config


def _plain(table: Table) -> Table:
    kept = {key: value for key, value in table.items() if key.lstrip("_") not in (*_RUNNING, *_READ_HERE)}
    return {key: _plain(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _matching(named: Any, table: Table, config: Any) -> Any:
    """The named class, or its twin if transformers took the config for another family's."""
    expected = named.config_class
    if isinstance(config, expected):
        return named
    head = named.__name__.removeprefix(expected.__name__.removesuffix("Config"))
    twin = _model_class(type(config).__name__.removesuffix("Config") + head)
    if not twin or (expected.model_type != table["model_type"] and not hasattr(config, "text_config")):
        raise Refusal(f"architectures: {named.__name__} is no model of the model_type '{table['model_type']}'")
    return twin


def _usual_class(config: Any, table: Table) -> Any:
    """For a config that names none: a model that generates has its head, and an encoder has none."""
    if config.is_encoder_decoder:
        tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"]
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        tasks = []
    else:
        has_labels = {"id2label", "num_labels"} & table.keys() and not hasattr(config, "text_config")
        tasks = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", *(["IMAGE_CLASSIFICATION"] if has_labels else [])]
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks]
    for mapping in (*mappings, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            kind = mapping[type(config)]
            return kind[0] if isinstance(kind, tuple | list) else kind
    raise Refusal(f"architectures: name a class, as transformers has no usual one for '{config.model_type}'")


def _text_class(kind: Any, text: Any) -> tuple[Any, Any] | None:
    """The class that is a multimodal model's text part with the same head, and its config, if transformers has one."""
    if kind.can_generate():
        task = "SEQ_TO_SEQ_CAUSAL_LM" if text.is_encoder_decoder else "CAUSAL_LM"
        mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
    else:
        mapping = transformers.MODEL_MAPPING if kind.__name__.endswith("Model") else {}
    return (mapping[type(text)], text) if type(text) in mapping else None


def _sizes(config: Any, table: Table) -> Iterator[tuple[str, Any, bool]]:
    """Each size that the config has: its key in the file, its value, and whether the file gives it."""
    for name in _SIZES:
        own = config.attribute_map.get(name, name)
        key = name if name in table else own
        if key in table or getattr(type(config), own, None) is not None:
            yield key, table.get(key, vars(config).get(own)), key in table


def _require_sizes(config: Any, table: Table) -> None:
    for key, value, _ in _sizes(config, table):
        if isinstance(value, int) and (value < 1 or isinstance(value, bool)):
            raise Refusal(f"{key}: expected a whole number from 1, got {value!r}")
        if isinstance(value, int) and "layer" in key and value > limits.LAYERS:
            raise Refusal(f"{key}: {value:,} is over the limit of {limits.LAYERS:,}")
    heads, shared = (vars(config).get(name) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared:
        origin = "" if "num_key_value_heads" in table else ", which is transformers' default,"
        raise Refusal(f"num_key_value_heads: {shared}{origin} does not divide the {heads} heads")


def _notes(config: Any, table: Table) -> list[str]:
    taken = [f"{key} = {value}" for key, value, is_given in _sizes(config, table) if not is_given and value]
    return [f"Not in the file, so transformers' defaults: {', '.join(taken)}."] if taken else []
