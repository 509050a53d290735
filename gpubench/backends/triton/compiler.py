"""Compiles a Triton program ahead of time, with no GPU. The small passes around it are the cupy backend's."""

import inspect
import os
import re
import subprocess
import tempfile
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpubench.backends.cuda.program import Cubin, CudaKernel, Program, Resources
from gpubench.backends.cupy import compiler as nvrtc
from gpubench.backends.triton import BACKEND
from gpubench.cache import cache_dir
from gpubench.files import digest

os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir() / "triton"))

# What a block may need to make its tensor descriptors in.
SCRATCH_BYTES = 1024
# Where tcgen05 keeps its sums. A program that asks for more compiles without an error, to a trap.
TENSOR_MEMORY_COLUMNS = 512
TYPES = {
    "float32": "fp32",
    "tf32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "uint8": "u8",
    "int32": "i32",
}
# The module of each program. A program takes pointers, and last its constants as C.
_MODULES = {
    "product": "gathered",
    "matrices": "described",
    "masked_rows": "masked_rows",
    "expert_product": "experts",
    **dict.fromkeys(("sort_pairs", "sum_pairs"), "routing"),
    "store_tokens": "cache_write",
    **dict.fromkeys(("packed_product", "quantise_rows"), "packed"),
    **dict.fromkeys(("attention", "attention_merge", "attention_queries", "attention_keys"), "flash"),
}


class Specialised(NamedTuple):
    """A Program's constants."""

    constants: Any
    pointers: tuple[str, ...]  # each one's dtype
    stages: int = 1


def compile_kernel(program: Program, sm: int) -> Any:
    """Triton's own result, with its PTX and metadata."""
    function = getattr(import_module(f"{__package__}.{_MODULES[program.source]}"), program.source)
    constants, pointers, stages = program.constants
    kinds = [*(f"*{TYPES[name]}" for name in pointers), "constexpr"]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = ASTSource(function, dict(zip(function.arg_names, kinds, strict=True)), {"C": constants}, aligned)
    options = {"num_warps": program.threads // 32, "num_stages": stages, "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget("cuda", sm, 32), options)
    used, most = _resources(compiled.asm["cubin"]), min(255, 65536 // program.threads)
    if used.local_bytes and used.registers < most:  # ptxas spilled to fit one more block
        return triton.compile(source, GPUTarget("cuda", sm, 32), options | {"maxnreg": most})
    return compiled


def _resources(code: bytes) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(code)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = dict(re.findall(r"(\w+):(\d+)", usage))
    return Resources(int(found["REG"]), 0, int(found["STACK"]))


def compile_program(program: Program, sm: int) -> Cubin:
    if program.source not in _MODULES:
        return nvrtc.compile_program(program, sm)
    compiled = compile_kernel(program, sm)
    facts, code = compiled.metadata, compiled.asm["cubin"]
    if (
        32 * facts.num_warps != program.threads
        or facts.global_scratch_size > SCRATCH_BYTES
        or facts.profile_scratch_size
    ):
        raise RuntimeError(f"Triton {triton.__version__} wants other threads or more scratch memory than were planned")
    if (columns := facts.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        raise ValueError(f"the tile needs {columns} columns of tensor memory, and a block has {TENSOR_MEMORY_COLUMNS}")
    return Cubin(facts.name, code, _resources(code), facts.shared)


class TritonKernel(CudaKernel):
    """A call to one of its programs ends in two more arguments: the scratch memory, or None, and None."""

    compiler = compile_program

    def unsupported(self) -> str | None:
        return super().unsupported() or BACKEND.obstacle(self.device)

    @cached_property
    def _compiled_by(self) -> str:
        return digest(super()._compiled_by, triton.__version__)

    def sources(self) -> tuple[Path, ...]:
        return *super().sources(), Path(inspect.getfile(nvrtc)).parent
