"""Tells an ONNX model by its opening, and names the formats that import does not read."""

from pathlib import Path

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
_BY_OPENING = {
    b"PK\x03\x04": ".zip",
    b"\x1f\x8b": ".gz",
    b"GGUF": ".gguf",
    b"\x89HDF": ".h5",
    b"\xd0\xcf\x11\xe0": ".xls",
}


def is_onnx_model(path: Path) -> bool:
    """Whether the file is an ONNX model. ValueError for a known format that import does not read."""
    with path.open("rb") as file:
        opening, ending = file.read(8), path.suffix.lower()
    is_model = opening.startswith(b"\x08")  # the number of its IR version
    if ending not in _NOT_READ or (is_model and ending == ".pb"):
        ending = next((known for mark, known in _BY_OPENING.items() if opening.startswith(mark)), "")
    if ending:
        raise ValueError("it is {}, which import does not read; {}".format(*_NOT_READ[ending]))
    return is_model or path.suffix.lower() == ".onnx"
