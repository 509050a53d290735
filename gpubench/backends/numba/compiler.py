"""Compiles a numba.cuda kernel to a cubin ahead of its launch, with link-time optimisation as numba itself does.

That needs no GPU, keeps numba's 90 microseconds of dispatch out of a launch, and lets tiles compile in other
processes, which numba's compiler lock would otherwise serialise.
"""

import re
from importlib import import_module

from cuda.core import Linker, LinkerOptions, ObjectCode

from gpubench.backends.cuda.program import Cubin, Program, read_resources
from gpubench.backends.numba.language import cuda, targeting


def compile_program(program: Program, sm: int) -> Cubin:
    kernel, signature = import_module(f"gpubench.backends.numba.{program.source}").build(
        program.constants, program.threads
    )
    bounds, capability = (program.threads, program.blocks_per_unit), divmod(sm, 10)
    with targeting(capability):
        code, _ = cuda.compile(
            kernel, signature, device=False, abi="numba", cc=capability, output="ltoir", launch_bounds=bounds
        )
    options = LinkerOptions(arch=f"sm_{sm}", link_time_optimization=True, ftz=True, verbose=True, no_cache=True)
    linker = Linker(ObjectCode.from_ltoir(code), options=options)
    cubin = bytes(linker.link("cubin").code)
    entry = re.search(rb"\.text\.(\w+)", cubin)
    assert entry is not None
    return Cubin(entry[1].decode(), cubin, read_resources(linker.get_info_log()))
