"""Saves a case's tensors so that anyone can reproduce it with another library."""

from io import BytesIO
from pathlib import Path

import numpy as np

from gpubench.files import write_atomically
from gpubench.measure.data import forward_outputs, seeded
from gpubench.ops import Arrays, Case
from gpubench.zip_seal import seal_zip


def write_dump(path: Path, case: Case, inputs: Arrays, outputs: Arrays) -> None:
    """The whole layer's inputs and its output, then what this pass read and what the backend wrote."""
    op, tensors = case.op, case.op.tensors()
    passes = ("forward",) if op.forward_only else (*op.passes, case.pass_)
    read = {name for pass_ in passes for name in op.reads(pass_)} - {*op.writes("forward")}
    arrays = seeded(case, [name for name in read if not tensors[name].internal]) | forward_outputs(case)
    arrays |= {name: v if v.dtype.kind in "iu" else v.astype(np.float32, copy=False) for name, v in inputs.items()}
    arrays = {
        name: values for name, values in arrays.items() if name not in tensors or not tensors[name].internal
    } | outputs
    arrays |= op.dumped(arrays)
    content = BytesIO()
    np.savez(content, **arrays)  # type: ignore[arg-type]
    seal_zip(content)
    write_atomically(path, content.getvalue())
