"""Hands a source to its reader, and applies the options of an import to what that finds."""

import os
import re
from dataclasses import replace
from pathlib import Path

from gpubench.errors import blaming, missing_extra
from gpubench.importers.benchdnn import is_list, read_descriptors
from gpubench.importers.formats import is_onnx_model
from gpubench.importers.found import Found
from gpubench.importers.hugging_face import Mode, Step, read_config
from gpubench.importers.precision import scheme_for, set_dtype, set_weights
from gpubench.importers.shapes import read_shapes
from gpubench.importers.weights import weights_name
from gpubench.suite import limits
from gpubench.suite.selection import Selection, named_dtypes
from gpubench.text import read_text

_CONFIG_MODES: dict[str, Mode] = {
    "prefill": "prefill",
    "inference": "prefill",
    "decode": "decode",
    "training": "training",
}


def is_module(source: str) -> bool:
    """Whether it names a PyTorch module, to read which is to run its code."""
    return bool(re.fullmatch(r".+\.py:\w+|.+\.(?i:pt2)", source))


def file_of(path: Path) -> Path:
    """A model's folder stands for its config.json."""
    return path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112 (Path raises on a name too long)


def read_source(
    path: Path,
    batch: int | None = None,
    sizes: dict[str, int] | None = None,
    mode: str | None = None,
    steps: int | None = None,
    weights: str | None = None,
    dtype: str | None = None,
) -> Found:
    """Reads a model, table or list as layers, or raises InputError. `sizes` fix ONNX's symbolic dimensions."""
    path, scheme = file_of(path), None
    weights = None if weights is None else weights_name(weights)
    dtypes = named_dtypes(Selection(dtypes=[] if dtype is None else [dtype]))
    with blaming(str(path)):
        is_config = path.suffix.lower() == ".json"
        is_onnx = not is_module(str(path)) and is_onnx_model(path)
        if sizes and not is_onnx:
            raise ValueError("--dim is for ONNX models")
        if not is_config and (steps or mode == "decode"):
            raise ValueError("--steps and --mode decode are for a config.json; any other model's inputs set them")
        if is_config:
            scheme = scheme_for(path, weights)
            (found,) = read_config(path, [Step(_CONFIG_MODES[mode or "prefill"], batch or 1, steps)])
            found.note(f"The mode is {mode or 'prefill'}, on {found.inputs}; --mode, --batch and --steps change it.")
            found.layers = [replace(draft, name=_within_block(draft.name) or draft.op.name) for draft in found.layers]
        elif is_onnx:
            with missing_extra("onnx", "importing an ONNX model"):
                from gpubench.importers.onnx_model import read_model
            found = read_model(path, batch, sizes or {}, None if mode in (None, "training") else ("forward",))
            if mode is None:
                found.note("This is a training step; import with --mode inference for the forward pass.")
        else:
            found = _read_module(str(path), mode) if is_module(str(path)) else _read_list(path, bool(batch), mode)
            found = _at_batch(found, batch) if batch else found
        if not found.layers:
            raise ValueError(" ".join(["it has no layer that gpubench can run.", *found.left_out_lines()]))
        if dtypes and found.times:
            raise ValueError("--dtype: published times hold only for their own dtype")
        set_weights(found, scheme, weights)
        if dtypes:
            set_dtype(found, *dtypes)
        if found.fallback_dtype:
            own = found.layers[0].dtype
            found.note(f"The suite is in {own}, and runs in {found.fallback_dtype} on a device without that.")
        return found


def _within_block(name: str) -> str:
    """model.layers.0.mlp.up is mlp.up, since equal blocks' layers are merged. One outside them keeps its last word."""
    parts = re.split(r"\.\d+(?:\.|$)", name, maxsplit=1)
    return parts[1] if len(parts) > 1 else name.rpartition(".")[2]


def _read_module(source: str, mode: str | None) -> Found:
    path = Path(source if source.lower().endswith(".pt2") else source.rpartition(":")[0])
    path.open("rb").close()  # so that a missing file is reported before PyTorch, which takes seconds, is loaded
    with missing_extra("torch", "importing a PyTorch module"):
        from gpubench.importers.pytorch.model import read_module
    return read_module(source, None if mode is None else mode == "training")


def _read_list(path: Path, has_batch: bool, mode: str | None) -> Found:
    if mode:
        raise ValueError("--mode is for models; for a list of shapes, run the suite with --pass")
    text = read_text(path, limits.FILE_BYTES)
    if not text.strip():
        raise ValueError("the file is empty")
    limits.require_within(text.count("\n"), limits.TABLE_ROWS, "lines")
    is_table = path.suffix.lower() in (".csv", ".tsv") or not is_list(text)
    return read_shapes(text, has_batch) if is_table else read_descriptors(text, path)


def _at_batch(found: Found, batch: int) -> Found:
    if any(draft.op.stands_alone for draft in found.layers):
        raise ValueError("--batch: a matrix product has no batch")
    batches = {draft.op.batch: draft.name for draft in found.layers}
    if found.is_model and len(batches) > 1:
        raise ValueError(
            f"--batch: '{[*batches.values()][1]}' has another batch than the input; change the example inputs"
        )
    scale = batch / next(iter(batches), 1)
    omissions = {what: one.scaled(scale) for what, one in found.omissions.items()}
    return replace(
        found, layers=[replace(draft, op=draft.op.with_batch(batch)) for draft in found.layers], omissions=omissions
    )
