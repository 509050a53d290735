"""The least time that a device's measured ceilings allow a case, and what it means when one is faster."""

from gpubench.backends.registry import baseline_backend
from gpubench.ops.quantised import multiplied_in
from gpubench.results.format import CaseResult

VENDOR = baseline_backend()
# Ceilings are measurements too, so a case has to pass one clearly to be flagged.
ABOVE_CEILING = 1.1
# How far an honest kernel can pass a ceiling. Reads alone, or writes that stay in the cache, beat a copy; data that was
# in a cache already beats it by far; and Winograd's convolutions multiply less. A built-in kernel queues all its work
# on the timed stream, so if it is a little above the peak, the peak was measured in a slow spell.
_OVER_A_COPY, _FROM_A_CACHE, _BY_WINOGRAD, _OVER_A_SLOW_PROBE = 2, 16, 4, 1.3
_LARGEST_CACHE_BYTES = 256 << 20


def arithmetic_dtype(case: CaseResult) -> str:
    """That of the ceiling on its FLOPs."""
    return multiplied_in(case.dtype, case.shape.get("weights")) if case.is_product else "float32"


def least_times(case: CaseResult, ceilings: dict[str, float]) -> dict[str, float]:
    """The milliseconds that each of the case's two ceilings allows, by the ceiling's name, if both are known."""
    if case.ranks > 1:  # it is the links that limit a collective
        return {}
    flops = case.flops if case.useful_flops is None else case.useful_flops
    amounts = {arithmetic_dtype(case): flops, "copy": case.bytes}
    return {name: amounts[name] / ceilings[name] / 1e6 for name in amounts} if all(map(ceilings.get, amounts)) else {}


def roofline(case: CaseResult, ceilings: dict[str, float]) -> tuple[float | None, str | None]:
    """The least time that the device's ceilings allow, and which of them sets it."""
    limits = [(ms, "memory" if name == "copy" else "compute") for name, ms in least_times(case, ceilings).items()]
    return max(limits) if limits else (None, None)


def is_too_low(case: CaseResult, flags: list[str], ms: float, ceilings: dict[str, float]) -> bool:
    """Whether some of the work escaped the clock: it was seen to, or nothing honest is that far above the ceilings."""
    if "other_stream" in flags:
        return True
    if "above_ceiling" not in flags:
        return False
    is_warm = bool(case.timing and not case.timing.flush and case.bytes <= _LARGEST_CACHE_BYTES)
    may_be_winograd = case.op == "conv" and (case.backend == VENDOR or bool(case.check and case.check.inexact))
    memory = _FROM_A_CACHE if is_warm else _OVER_A_COPY
    arithmetic = _BY_WINOGRAD if may_be_winograd else _OVER_A_SLOW_PROBE if case.kernel == "builtin" else ABOVE_CEILING
    least = least_times(case, ceilings)
    is_explained = any(one > ms for one in least.values()) and all(
        one <= ms * (memory if name == "copy" else arithmetic) for name, one in least.items()
    )
    return not is_explained
