"""What softmax and the losses share: the normaliser, and hard data for it."""

from dataclasses import replace

import numpy as np

from gpubench.ops.hard import Arrays, HardData
from gpubench.ops.op import Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.spotlight import Spotlight, solid

LOGIT_LIMIT = 2.0


def log_sum_exp(x: np.ndarray) -> np.ndarray:
    peak = x.max(-1)
    return np.asarray(peak + np.log(np.exp(x - peak[..., None]).sum(-1)))


def sensitivity(inputs: Arrays) -> np.ndarray:
    """An exponential magnifies the rounding of its argument, and of the normaliser in it. The bound allows for 16."""
    normaliser = inputs["normaliser"][..., None]
    return np.maximum(np.maximum(np.abs(inputs["x"] - normaliser), np.abs(normaliser)) / 16, 1)


def shifted_logits(spread: float, near: float, far: float) -> list[HardData]:
    """Rows far above zero and far below it, by two distances in turn, so that no one maximum serves them all."""

    def shifted(name: str, sign: int) -> HardData:
        def change(inputs: Arrays) -> Arrays:
            x = inputs["x"]
            offsets = np.resize(np.array([near, far], np.float32), x.shape[:-1])[..., None]
            # The largest stays clear of the next, which the shift would otherwise round to the same value.
            return {"x": spread * (x + (x == x.max(-1, keepdims=True)) / np.float32(4)) + sign * offsets}

        return HardData(name, change)

    return [shifted("large logits", 1), shifted("far negative logits", -1)]


def with_leads(x: np.ndarray, is_lead: np.ndarray) -> np.ndarray:
    """Logits of which the leads have like shares, and the others next to none."""
    return np.where(is_lead, x / 8, x - 40)


def leading_logits(x: Tensor, precision: Precision, leads: int) -> list[HardData]:
    """Among thousands of like logits, one that a sum or a maximum leaves out would be lost in the rounding."""
    few, lone = (Spotlight.on(x, x.axes[-1:], count) for count in (leads, 1))
    # Below the numbers that kernels put in place of minus infinity, where the format has room.
    peak, rest = (-(2.0**17), -(2.0**18)) if precision.largest_exponent > 18 else (-57344.0, -61440.0)

    def with_labels(light: Spotlight, turn: int, inputs: Arrays) -> Arrays:
        """A label is one of the leads, or its loss would be too large for a small error to show."""
        changed = {"dy": solid(inputs["dy"])} if "dy" in inputs else {}
        labels = light.positions(turn)[:, 0].astype(np.int32).reshape(x.shape[:-1])
        return changed | ({"labels": labels} if "labels" in inputs else {})

    def dominant(turn: int, inputs: Arrays) -> Arrays:
        return {"x": with_leads(inputs["x"], few.mask(turn))} | with_labels(few, turn, inputs)

    def alone(turn: int, inputs: Arrays) -> Arrays:
        return {"x": np.where(lone.mask(turn), np.float32(peak), np.float32(rest))}

    return [
        # With so few terms, the errors of coarse exponentials do not average out.
        *(replace(one, is_coarse=False) for one in few.in_turns("a few dominant logits", dominant)),
        *lone.in_turns("one logit far above the others, and all far below zero", alone),
    ]
