"""How often each of a run's cases counts in its step. Every total reads this."""

from collections.abc import Sequence
from typing import Any

JOINT = "joint"  # the flag of a backward pass that a library cannot run apart from the other


def backward_of(case: Any) -> tuple[object, ...]:
    """Equal for the two backward passes of one layer on one kernel."""
    return case.layer, case.batch, case.dtype, case.backend, case.kernel


def repeats_in_step(cases: Sequence[Any]) -> list[int]:
    """Each case's layer's repeats, but none for a gradient pass that a joint coefficient pass includes."""
    whole = {backward_of(case) for case in cases if JOINT in case.flags and case.pass_ == "coefficient"}
    return [0 if whole and case.pass_ == "gradient" and backward_of(case) in whole else case.repeat for case in cases]


def step_weights(cases: Sequence[Any]) -> list[int]:
    """Those repeats, but nothing for a bucket or a swept density, which is no part of the step."""
    return [0 if case.variant_of else count for case, count in zip(cases, repeats_in_step(cases), strict=True)]
