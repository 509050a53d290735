"""Compiles a .cu file with its constants. NVRTC needs no GPU, and releases the GIL."""

from io import StringIO
from pathlib import Path
from typing import Any

from cuda.core import Program as Nvrtc
from cuda.core import ProgramOptions

from gpubench.backends.cuda.program import Cubin, Program, read_resources
from gpubench.devices.toolchain import nvrtc_version

_FOLDER = Path(__file__).parent
# A compile that NVRTC finds in its own cache logs no resources. Earlier versions have no cache, and reject the option.
_CACHES_FROM = (12, 9)


def _initialiser(value: Any) -> str:
    """A NamedTuple as C++ designated initialisers, so that the compiler checks the names on both sides."""
    if hasattr(value, "_asdict"):
        return "{" + ", ".join(f".{name} = {_initialiser(item)}" for name, item in value._asdict().items()) + "}"
    if isinstance(value, str):
        return f"DType::{value}"
    return f"float({value!r})" if isinstance(value, float) else str(value).lower()


def compile_program(program: Program, sm: int) -> Cubin:
    source = (
        f"#define CONSTANTS {_initialiser(program.constants)}\n"
        f"constexpr int THREADS = {program.threads}, BLOCKS_PER_UNIT = {program.blocks_per_unit};\n"
        f'#line 1 "{program.source}.cu"\n{(_FOLDER / f"{program.source}.cu").read_text()}'
    )
    options = ProgramOptions(
        arch=f"sm_{sm}",
        std="c++20",
        ftz=True,
        include_path=[str(_FOLDER)],
        ptxas_options=["-v"],
        device_as_default_execution_space=True,
        no_cache=nvrtc_version() >= _CACHES_FROM,
    )
    log = StringIO()
    code = Nvrtc(source, "c++", options).compile("cubin", logs=log).code
    return Cubin(program.source, bytes(code), read_resources(log.getvalue()))
