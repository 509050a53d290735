"""Connectionist temporal classification: a loss for each sequence of logits, whose last class is the blank.

The forward pass runs both recursions and saves each frame's `occupancy`: the posterior of each of the label's
positions, and last that of the blank. It also gives the best path and its edit distance from the label.
"""

import math
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.bounds import Bounds
from gpubench.ops.fields import CountOrZero
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Sequences, within_lengths
from gpubench.ops.logits import LOGIT_LIMIT, log_sum_exp, sensitivity, shifted_logits
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.spotlight import Spotlight, by_risk


def _arrivals(emissions: np.ndarray, states: np.ndarray) -> np.ndarray:
    """[frame, state]: the log probability of the paths that reach a state, before it emits."""
    skips = np.full(len(states), -np.inf)
    skips[2:][states[2:] != states[:-2]] = 0
    before = np.full(len(states) + 2, -np.inf)
    stay, advance, skip = before[2:], before[1:-1], before[:-2]
    stay[0] = 0
    arrivals = np.empty_like(emissions)
    for arrival, emission in zip(arrivals, emissions, strict=True):
        np.logaddexp(np.logaddexp(stay, advance), skip + skips, out=arrival)
        np.add(arrival, emission, out=stay)
    return arrivals


def _spelling(label: np.ndarray, blank: int, frames: int, number: int) -> np.ndarray:
    """A class for each frame: the label at a symbol a frame, so that no two frames of it can change places, and blanks.

    Number 0 has half of the label at either end. The others move it along the frames, and lack its first and last
    symbols, which a path that may begin or end anywhere would not pay for.
    """
    repeats = np.flatnonzero(label[1:] == label[:-1]) + 1
    symbols = np.insert(label, repeats, blank)[:frames]
    spare = frames - len(symbols)
    if number == 0:
        return np.insert(symbols, len(symbols) // 2, np.full(spare, blank))
    start, path = min((number - 1) * len(symbols) % frames, spare), np.full(frames, blank)
    inner = symbols[1:-1]
    path[start + 1 : start + 1 + len(inner)] = inner
    return path


def edit_distance(first: np.ndarray, second: np.ndarray) -> int:
    """Levenshtein's distance. The loop is over `first`, so give it the shorter."""
    places = row = np.arange(len(second) + 1)
    for symbol in first:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (second != symbol))])
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])


class Ctc(Op):
    name: ClassVar[str] = "ctc"

    input: Sequences
    labels: CountOrZero

    @model_validator(mode="after")
    def _has_classes(self) -> Self:
        if self.classes < 2:
            raise ValueError(
                f"input: features: ctc needs 2 classes or more, a label and the blank, but gets {self.input}"
            )
        # The kernels' exponents are whole numbers in float32, and a frame takes at most this many bits from a path.
        if self.input.steps > (most := int(2**24 / (math.log2(self.classes) + 2 * LOGIT_LIMIT / math.log(2)))):
            raise ValueError(f"input: steps: ctc takes at most {most:,} with {self.classes} classes")
        return self

    @property
    def classes(self) -> int:
        return self.input.features or 0

    @property
    def width(self) -> int:
        """Of a row of labels."""
        return max(self.labels, 1)

    @property
    def output(self) -> None:
        return None

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (1,)

    def tensors(self) -> dict[str, Tensor]:
        frames, axes = (self.input.steps, self.batch), ("step", "batch")
        x = Tensor((*frames, self.classes), "sequence", LOGIT_LIMIT, axes=(*axes, "class"))
        loss, count = (
            Tensor((self.batch,), "matrix", axes=("batch",)),
            Tensor((self.batch,), "integers", axes=("batch",)),
        )
        return {
            "x": x,
            "lengths": count,
            "labels": Tensor((self.batch, self.width), "integers", axes=("batch", "symbol")),
            "label_lengths": count,
            "y": loss,
            "normaliser": Tensor(frames, "matrix", internal=True, axes=axes),
            "occupancy": Tensor((*frames, self.width + 1), "sequence", internal=True, axes=(*axes, "state")),
            "decoded": Tensor(frames[::-1], "integers", internal=True, axes=axes[::-1]),  # padded with the blank
            "edit_distance": replace(count, internal=True),
            "dy": loss,
            "dx": x,
        }

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            return ("x", "lengths", "labels", "label_lengths")
        return ("x", "labels", "label_lengths", "normaliser", "occupancy", "dy")

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y", "normaliser", "occupancy", "decoded", "edit_distance") if pass_ == "forward" else ("dx",)

    def flops(self, pass_: str) -> int:
        frame = 4 * self.classes + 8 * (2 * self.labels + 1) if pass_ == "forward" else 3 * self.classes + self.labels
        return self.input.steps * self.batch * frame

    def terms(self, pass_: str) -> int:
        return self.classes + self.labels

    def extra_roundings(self) -> float:
        return 16 + math.sqrt(self.classes) / 16

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        if inexact and not roundings and pass_ == "forward":
            # The posteriors' magnitudes already grow with the square root of the frames.
            roundings = 8 * self.typical_loss
        return super().error_bounds(pass_, precision, inexact, roundings)

    @property
    def typical_loss(self) -> float:
        """On seeded logits, at most. In plain log space every frame rounds a number of this size."""
        return self.input.longest * (1 + math.log(self.classes))

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        doubts = Spotlight((self.input.steps, self.batch), (0,), 8)
        spelt = doubts.in_turns("logits that spell the label, but for a few frames", partial(self._spelt, doubts))
        return [*shifted_logits(1, 120, 200), *(replace(one, is_coarse=False) for one in spelt)]

    def _spelt(self, doubts: Spotlight, turn: int, inputs: Arrays) -> Arrays:
        """One path has nearly all of the probability, so the loss is small enough for a single frame to show in it."""
        x = inputs["x"].copy()
        lead, doubted = 4 + math.log(x.size / self.batch), np.nonzero(doubts.mask(turn))
        rivals = np.resize(np.roll(by_risk(self.classes), -turn * len(doubted[0])), len(doubted[0]))
        x[(*doubted, rivals)] = lead + 3
        for row, (frames, count) in enumerate(zip(inputs["lengths"], inputs["label_lengths"], strict=True)):
            path = _spelling(inputs["labels"][row, :count], self.classes - 1, frames, turn + row)
            x[np.arange(frames), row, path] = lead
        return {"x": x}

    def integers(self) -> Arrays:
        """Labels run from the longest to an empty one, and every fourth symbol repeats the one before."""
        labels = np.random.default_rng(3).integers(self.classes - 1, size=(self.batch, self.width), dtype=np.int32)
        labels[:, 1::4] = labels[:, :-1:4]
        counts = np.linspace(self.labels, 0, self.batch).round().astype(np.int32)
        return super().integers() | {"labels": labels, "label_lengths": counts}

    def _gradient(self, inputs: Arrays, sign: int) -> np.ndarray:
        occupancy = inputs["occupancy"]
        live = occupancy.sum(-1) > 0.5  # neither padding nor a sequence that its label cannot fit
        dx = np.zeros_like(inputs["x"])
        dx[live] = np.exp(inputs["x"][live] - inputs["normaliser"][live, None])
        dx[..., -1] += sign * occupancy[..., -1]
        for position, symbols in enumerate(inputs["labels"].T):
            dx[:, np.arange(self.batch), symbols] += sign * occupancy[..., position]
        return np.asarray(dx * inputs["dy"][:, None])

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "gradient":
            return {"dx": self._gradient(inputs, -1)}
        x, blank, tensors = inputs["x"], self.classes - 1, self.tensors()
        normaliser = log_sum_exp(x) * within_lengths(len(x), inputs["lengths"])
        y, occupancy = np.full(self.batch, np.inf), np.zeros(tensors["occupancy"].shape)
        decoded, distances = np.full(tensors["decoded"].shape, blank, np.int32), np.zeros(self.batch, np.int32)
        for row, (frames, count) in enumerate(zip(inputs["lengths"], inputs["label_lengths"], strict=True)):
            label, states = inputs["labels"][row, :count], np.full(2 * count + 1, blank)
            states[1::2] = label
            emissions = x[:frames, row, states] - normaliser[:frames, row, None]
            paths = (
                _arrivals(emissions, states) + emissions + _arrivals(emissions[::-1, ::-1], states[::-1])[::-1, ::-1]
            )
            if np.isfinite(paths[0].max()):
                totals = log_sum_exp(paths)
                y[row], posterior = -totals[0], np.exp(paths - totals[:, None])
                occupancy[:frames, row, :count] = posterior[:, 1::2]
                occupancy[:frames, row, -1] = posterior[:, ::2].sum(-1)
            best = x[:frames, row].argmax(-1)
            best = best[(best != blank) & (np.diff(best, prepend=-1) != 0)]
            decoded[row, : len(best)], distances[row] = best, edit_distance(label, best)
        return dict(zip(self.writes(pass_), (y, normaliser, occupancy, decoded, distances), strict=True))

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "gradient":
            return {"dx": np.abs(self._gradient(inputs, 1)) * sensitivity(inputs)}
        lengths, occupancy = inputs["lengths"], inputs["occupancy"]
        live, loss = within_lengths(self.input.steps, lengths), np.nan_to_num(inputs["y"], posinf=0)
        # Every frame rounds a path's probability once more, so its error walks at random.
        drift = (occupancy.sum(-1) > 0.5) * (1 + np.sqrt(lengths) / 4)
        # A frame's logits and normaliser are rounded at their own size before they are subtracted.
        coarseness = np.maximum(np.abs(inputs["normaliser"]).max(0) / 32, 1)
        drift *= coarseness
        return {
            "y": loss + lengths * coarseness,
            "normaliser": (1 + np.abs(inputs["normaliser"])) * live,
            "occupancy": np.broadcast_to(drift[..., None], occupancy.shape).astype(np.float32),
        }

    def metrics(self, inputs: Arrays, outputs: Arrays) -> dict[str, float]:
        possible = outputs["y"][np.isfinite(outputs["y"])]
        found = {"loss": float(possible.mean(dtype=np.float64))} if possible.size else {}
        found |= {"infinite_losses": self.batch - possible.size} if possible.size < self.batch else {}
        return found | ({"edit_distance": float(outputs["edit_distance"].mean())} if "edit_distance" in outputs else {})
