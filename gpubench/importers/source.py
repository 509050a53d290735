"""Tells which kind of file a source is."""

import os
import re
from dataclasses import replace
from pathlib import Path

from gpubench.errors import blaming, missing_extra
from gpubench.importers.benchdnn import is_list, read_descriptors
from gpubench.importers.found import Found
from gpubench.importers.hugging_face import Mode, Step, read_config
from gpubench.importers.precision import scheme_for, set_dtype, set_weights
from gpubench.importers.shapes import read_shapes
from gpubench.importers.weights import weights_name
from gpubench.suite import limits
from gpubench.suite.selection import Selection, named_dtypes
from gpubench.text import read_text

_FROM_PYTORCH = "build the model in a Python function and import model.py:build, or save it with torch.export.save"
_TO_ONNX = "convert it to ONNX"
_AS_CSV = "save the sheet as CSV"
# Formats that people bring, by their endings: what each is, and what to do instead.
_NOT_READ = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pkl"), ("a PyTorch file", _FROM_PYTORCH)),
    ".safetensors": ("a safetensors file, which holds weights and no graph", _FROM_PYTORCH),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), ("a Keras model", _TO_ONNX)),
    **dict.fromkeys((".pb", ".pbtxt"), ("a TensorFlow graph", _TO_ONNX)),
    ".tflite": ("a TensorFlow Lite model", _TO_ONNX),
    ".gguf": ("a GGUF model", _TO_ONNX),
    **dict.fromkeys((".prototxt", ".caffemodel"), ("a Caffe model", _TO_ONNX)),
    **dict.fromkeys((".engine", ".plan"), ("a TensorRT engine", "import the ONNX model that it was built from")),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), ("an Excel workbook", _AS_CSV)),
    ".ods": ("an OpenDocument spreadsheet", _AS_CSV),
    ".parquet": ("a Parquet table", "save it as CSV"),
    ".py": ("Python", "name the function that builds the model, as in model.py:build"),
    ".toml": ("a suite already", "give it to gpubench run"),
    ".gz": ("compressed with gzip", "unpack it first"),
    ".zip": ("a zip archive, as PyTorch's files and Excel's workbooks also are", "unpack or export it first"),
}
_CONFIG_MODES: dict[str, Mode] = {
    "prefill": "prefill",
    "inference": "prefill",
    "decode": "decode",
    "training": "training",
}
_BY_OPENING = {
    b"PK\x03\x04": ".zip",
    b"\x1f\x8b": ".gz",
    b"GGUF": ".gguf",
    b"\x89HDF": ".h5",
    b"\xd0\xcf\x11\xe0": ".xls",
}


def _is_onnx(path: Path) -> bool:
    """Whether the file is an ONNX model. ValueError for a known format that import does not read."""
    with path.open("rb") as file:
        opening, ending = file.read(8), path.suffix.lower()
    is_model = opening.startswith(b"\x08")  # the number of its IR version
    if ending not in _NOT_READ or (is_model and ending == ".pb"):
        ending = next((known for mark, known in _BY_OPENING.items() if opening.startswith(mark)), "")
    if ending:
        raise ValueError("it is {}, which import does not read; {}".format(*_NOT_READ[ending]))
    return is_model or path.suffix.lower() == ".onnx"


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
    path, scheme, weights = file_of(path), None, None if weights is None else weights_name(weights)
    dtypes = named_dtypes(Selection(dtypes=[] if dtype is None else [dtype]))
    with blaming(str(path)):
        is_config, is_onnx = path.suffix.lower() == ".json", not is_module(str(path)) and _is_onnx(path)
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
    Path(source if source.lower().endswith(".pt2") else source.rpartition(":")[0]).open("rb").close()
    with missing_extra("torch", "importing a PyTorch module"):
        from gpubench.importers.pytorch.model import read_module
    return read_module(source, None if mode is None else mode == "training")


def _read_list(path: Path, has_batch: bool, mode: str | None) -> Found:
    if mode:
        raise ValueError("--mode is for models; for a list of shapes, run the suite with --pass")
    text = read_text(path, limits.FILE_BYTES)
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
