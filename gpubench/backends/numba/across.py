"""A sum or a maximum across neighbouring threads, which each get it. The whole block must call it together."""

from typing import Any

from gpubench.backends.numba.language import cuda, inline, libdevice, quotient, remainder, u32

_WARP = 0xFFFFFFFF


def make_across(lanes: int, maximum: bool = False) -> Any:
    """across(value, a shared array with a float for each warp)."""
    turns, warps = min(lanes, 32).bit_length() - 1, lanes // 32

    @inline
    def combined(first: Any, second: Any) -> Any:
        return libdevice.fmaxf(first, second) if maximum else first + second

    @inline
    def across(value: Any, shared: Any) -> Any:
        for turn in range(turns):
            value = combined(value, cuda.shfl_xor_sync(_WARP, value, 1 << turn))
        if warps > 1:
            thread = u32(cuda.threadIdx.x)
            cuda.syncthreads()  # the last call's readers are done
            if remainder(thread, 32) == u32(0):
                shared[quotient(thread, 32)] = value
            cuda.syncthreads()
            value = shared[u32(quotient(thread, lanes) * warps)]
            for warp in range(1, warps):
                value = combined(value, shared[u32(quotient(thread, lanes) * warps + warp)])
        return value

    return across
