"""How a published model's weights are stored: the format that its config names, and the layers that it exempts."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpubench.errors import Refusal
from gpubench.importers.flow import Flow
from gpubench.importers.graph import Node
from gpubench.importers.hugging_face.reader import Table, json_in
from gpubench.importers.tally import tied_nodes
from gpubench.importers.weights import WHOLE_ROW, head_of, usually_quantised
from gpubench.ops.fields import whole
from gpubench.ops.quantised import DEFAULT_GROUP, FORMATS

_BESIDE = "hf_quant_config.json"
_EXEMPTING = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MODELOPT = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8_block",
    "NVFP4": "nvfp4",
    "W4A16_AWQ": "int4",
    "W8A16": "int8",
}
_NO_ZERO_POINTS = "The published weights have zero points, which are neither counted nor timed."
_WIDE_ACTIVATIONS = "The published model has 4-bit activations too. Here they have 16 bits."
_WIDE_CACHE = "The published model quantises its cache. Here the cache has the activations' dtype."


@dataclass(frozen=True)
class Scheme:
    weights: str
    group: int | None = None  # for integers
    exempt: tuple[re.Pattern[str], ...] = ()
    has_head: bool = False  # the language-model head is quantised too, unless it is exempt
    notes: tuple[str, ...] = ()  # where the published model differs from this

    def covers(self, module: str) -> bool:
        return not any(pattern.search(name) for pattern in self.exempt for name in (module, _of_text(module)))


def published_scheme(table: Table, folder: Path) -> Scheme | None:
    """From a config, or from the file that ModelOpt writes beside it. Refusal names a format that is not supported."""
    text = table.get("text_config")
    stated = table.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)
    place = "quantization_config" if stated else _BESIDE
    if not stated and not (folder / _BESIDE).is_file():
        return None
    try:
        if not stated:
            stated = {"quant_method": "modelopt"} | _table(json_in(folder / _BESIDE))
        return _scheme(_table(stated))
    except (ValueError, re.error) as error:
        raise Refusal(
            f"{place}: {error}. --weights runs the model in another format: {', '.join(FORMATS)} or none"
        ) from None


def quantised_by(scheme: Scheme, flow: Flow) -> list[Node]:
    """A head that is the embedding's table stays as that is."""
    head = head_of(flow)
    heads = [head] if head and scheme.has_head and head not in tied_nodes(flow.nodes) else []
    return [node for node in (*usually_quantised(flow), *heads) if scheme.covers(node.name)]


def _table(value: Any) -> Table:
    if not isinstance(value, dict):
        raise ValueError(f"expected a table, got {value!r:.60}")
    return value


def _unsupported(what: str) -> ValueError:
    return ValueError(f"the format {what:.80} is not supported")


def _scheme(stated: Table) -> Scheme:
    stated = stated | _table(stated.get("quantization") or {})
    is_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    method = str(stated.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "modelopt")).lower()
    if method in ("fp8", "fbgemm_fp8"):
        if stated.get("fmt", "e4m3") != "e4m3":
            raise _unsupported(f"fp8 in {stated['fmt']}")
        scheme = _fp8(stated.get("weight_block_size"))
    elif method == "mxfp4":
        scheme = Scheme("mxfp4")
    elif method in ("gptq", "awq"):
        has_zeros = stated.get("zero_point", True) if method == "awq" else not stated.get("sym", True)
        scheme = _integers(method, stated.get("bits", 4), stated.get("group_size", DEFAULT_GROUP), has_zeros)
        scheme = replace(scheme, has_head=stated.get("lm_head") is True)
    elif method == "compressed-tensors":
        scheme = _compressed(stated)
    elif method.startswith("modelopt"):
        scheme = _modelopt(stated)
    else:
        raise _unsupported(method)
    for key in ("dynamic", "modules_in_block_to_quantize", "expert_dtype"):
        if stated.get(key):
            raise _unsupported(f"{method} with {key}")
    if stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme"):
        scheme = replace(scheme, notes=(*scheme.notes, _WIDE_CACHE))
    return replace(scheme, exempt=tuple(_pattern(name) for key in _EXEMPTING for name in _names(stated, key)))


def _fp8(block: Any) -> Scheme:
    if block and block != [FORMATS["fp8_block"].block_units, FORMATS["fp8_block"].group]:
        raise _unsupported(f"fp8 in blocks of {block}")
    return Scheme("fp8_block" if block else "fp8")


def _integers(method: str, bits: Any, group: Any, has_zeros: bool) -> Scheme:
    bits, group = whole(bits), whole(group)
    if bits not in (4, 8):
        raise _unsupported(f"{method} with {bits} bits")
    if type(group) is not int or (group < 1 and group != WHOLE_ROW):
        raise ValueError(f"group_size: expected a whole number from 1, or {WHOLE_ROW}, got {group!r:.60}")
    return Scheme(f"int{bits}", group, notes=(_NO_ZERO_POINTS,) if has_zeros else ())


def _modelopt(stated: Table) -> Scheme:
    algorithm = str(stated.get("quant_algo")).upper()
    if not (weights := _MODELOPT.get(algorithm)):
        raise _unsupported(algorithm if stated.get("quant_algo") else "with no quant_method or quant_algo")
    group = whole(stated.get("group_size"))
    if FORMATS[weights].is_integer:
        bits, usual = (4, DEFAULT_GROUP) if weights == "int4" else (8, WHOLE_ROW)
        return _integers(algorithm, bits, group or usual, bool(stated.get("has_zero_point")))
    if weights == "nvfp4" and group not in (None, FORMATS[weights].group):
        raise _unsupported(f"{algorithm} in groups of {group}")
    return Scheme(weights, notes=(_WIDE_ACTIVATIONS,) if weights == "nvfp4" else ())


def _compressed(stated: Table) -> Scheme:
    groups = [_table(one) for one in _table(stated.get("config_groups")).values()]
    if _table(stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with sparse weights")
    if len(groups) != 1 or groups[0].get("targets", ["Linear"]) != ["Linear"]:
        raise _unsupported("compressed-tensors with targets other than every Linear")
    weights, inputs = _table(groups[0].get("weights")), _table(groups[0].get("input_activations") or {})
    kind, bits, group = weights.get("type", "int"), whole(weights.get("num_bits", 8)), whole(weights.get("group_size"))
    if kind == "int" and not inputs:
        scheme = _integers("compressed-tensors", bits, group or WHOLE_ROW, not weights.get("symmetric", True))
    elif (kind, bits) == ("float", 8) and inputs:
        scheme = _fp8(weights.get("block_structure"))
    elif (kind, bits) == ("float", 4) and group in (FORMATS["nvfp4"].group, FORMATS["mxfp4"].group):
        name = "nvfp4" if group == FORMATS["nvfp4"].group else "mxfp4"
        scheme = Scheme(name, notes=(_WIDE_ACTIVATIONS,) if inputs else ())
    else:
        raise _unsupported(f"compressed-tensors W{bits}A{inputs.get('num_bits', 16)} ({kind})")
    return replace(scheme, has_head=True)


def _names(stated: Table, key: str) -> list[str]:
    names = stated.get(key) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{key}: expected a list of modules' names, got {names!r:.60}")
    return names


def _of_text(name: str) -> str:
    """A module's name in the text model alone."""
    return name.replace("language_model.", "")


def _pattern(name: str) -> re.Pattern[str]:
    """A regular expression after "re:". Otherwise whole words of a name, so that mlp.gate is not mlp.gate_proj."""
    if name.startswith("re:"):
        return re.compile(f"^(?:{name.removeprefix('re:')})")
    words = re.escape(_of_text(name).strip(".")).replace(r"\*", ".*")
    return re.compile(rf"(^|\.){words}(\.|$)")
