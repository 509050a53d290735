"""Tells which kind of file a source is."""

from dataclasses import replace
from pathlib import Path

from gpubench.errors import blaming, missing_extra
from gpubench.importers.benchdnn import is_list, read_descriptors
from gpubench.importers.found import Found
from gpubench.importers.shapes import read_shapes
from gpubench.suite import limits
from gpubench.text import read_text

_FROM_PYTORCH = "export it with torch.onnx.export"
_TO_ONNX = "convert it to ONNX"
_AS_CSV = "save the sheet as CSV"
# Formats that people bring, by their endings: what each is, and what to do instead.
_NOT_READ = {
    **dict.fromkeys((".pt", ".pth", ".pt2", ".ckpt", ".pkl"), ("a PyTorch file", _FROM_PYTORCH)),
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
    ".json": ("JSON", "for a result, use gpubench report; for a model, export it to ONNX"),
    ".toml": ("a suite already", "give it to gpubench run"),
    ".gz": ("compressed with gzip", "unpack it first"),
    ".zip": ("a zip archive, as PyTorch's files and Excel's workbooks also are", "unpack or export it first"),
}
_BY_OPENING = {
    b"PK\x03\x04": ".zip",
    b"\x1f\x8b": ".gz",
    b"GGUF": ".gguf",
    b"\x89HDF": ".h5",
    b"\xd0\xcf\x11\xe0": ".xls",
}


def _is_onnx(path: Path) -> bool:
    """ValueError for a format that is known, and not read."""
    with path.open("rb") as file:
        opening, ending = file.read(8), path.suffix.lower()
    is_model = opening.startswith(b"\x08")  # the number of its IR version
    if ending not in _NOT_READ or (is_model and ending == ".pb"):
        ending = next((known for mark, known in _BY_OPENING.items() if opening.startswith(mark)), "")
    if ending:
        raise ValueError("it is {}, which import does not read; {}".format(*_NOT_READ[ending]))
    return is_model or path.suffix.lower() == ".onnx"


def read_source(path: Path, batch: int | None = None, sizes: dict[str, int] | None = None) -> Found:
    """`sizes` are those of an ONNX model's symbolic dimensions. InputError if the file gives no layer."""
    with blaming(str(path)):
        if _is_onnx(path):
            with missing_extra("onnx", "importing an ONNX model"):
                from gpubench.importers.onnx_layers import read_model
            found = read_model(path, batch, sizes or {})
        elif sizes:
            raise ValueError("--dim is for ONNX models")
        else:
            text = read_text(path, limits.FILE_BYTES)
            limits.require_within(text.count("\n"), limits.TABLE_ROWS, "lines")
            is_table = path.suffix.lower() in (".csv", ".tsv") or not is_list(text)
            found = read_shapes(text, bool(batch)) if is_table else read_descriptors(text, path)
            found = _at_batch(found, batch) if batch else found
        if not found.layers:
            raise ValueError(" ".join(["it has no layer that gpubench can run.", *found.left_out_lines()]))
        return found


def _at_batch(found: Found, batch: int) -> Found:
    if any(draft.op.stands_alone for draft in found.layers):
        raise ValueError("--batch: a matrix product has no batch")
    return replace(found, layers=[replace(draft, op=draft.op.with_batch(batch)) for draft in found.layers])
