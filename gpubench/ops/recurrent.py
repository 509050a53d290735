"""One recurrent layer, starting from a zero state, with PyTorch's gates in PyTorch's order.

With both directions, the reverse one's weights follow the forward one's along the first axis, and its outputs follow
along the features. Every sequence that a pass writes is zero past its length.

The forward pass saves the activated `gates`, the `previous` step's output, and `cells` (an LSTM's state, or a GRU's
hidden term of the new gate). The gradient pass saves the gates' gradients, `dgates`, from which the coefficient pass
is two plain products. A GRU's differ on the hidden side, where they are `dhidden`.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from gpubench.ops.fields import Count
from gpubench.ops.hard import HardData, draws
from gpubench.ops.inputs import Sequences, within_lengths
from gpubench.ops.op import PASSES, Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.spotlight import Spotlight, few_terms

Triple = tuple[np.ndarray, np.ndarray, np.ndarray]
# In 16 bits a gate near 1 is saved too coarsely to give its slope to fewer roundings than this.
_OF_A_SLOPE = {"forward": 0, "gradient": 16, "coefficient": 16}


def _direction(word: Any) -> Any:
    name = word.strip().lower() if isinstance(word, str) else word
    return "both" if name == "bidirectional" else name


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values))


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


class Recurrent(Op):
    passes: ClassVar[tuple[str, ...]] = PASSES
    is_product: ClassVar[bool] = True
    is_exact: ClassVar[bool] = False
    gates: ClassVar[int]
    saved: ClassVar[tuple[str, ...]]  # what the gradient pass needs of the forward one
    hidden_gradient: ClassVar[str] = "dgates"
    tanh_gate: ClassVar[int] = 0
    keeping_gate: ClassVar[int | None] = None  # the one that carries the state over from the step before

    input: Sequences
    units: Count
    direction: Annotated[Literal["forward", "reverse", "both"], BeforeValidator(_direction)] = "forward"

    @abstractmethod
    def step(self, projected: np.ndarray, hidden: np.ndarray, output: np.ndarray, cell: np.ndarray) -> Triple:
        """The gates, cell and output, from both products and the step before's output and cell."""

    @abstractmethod
    def step_back(self, dy: np.ndarray, carry: np.ndarray, saved: Arrays) -> Triple:
        """The gates' gradients on the input side and on the hidden side, and what bypasses the weights."""

    @model_validator(mode="after")
    def _has_features(self) -> Self:
        return self._require_features()

    @property
    def features(self) -> int:
        return self.input.features or 0

    @property
    def parameters(self) -> int:
        return len(self.reversals) * self.gates * self.units * (self.features + self.units + 2)

    @property
    def reversals(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the last step to the first."""
        return {"forward": (False,), "reverse": (True,), "both": (False, True)}[self.direction]

    @property
    def output(self) -> Sequences:
        return self.input.of(len(self.reversals) * self.units)

    def tensors(self) -> dict[str, Tensor]:
        outputs, limit = len(self.reversals) * self.units, self.units**-0.5
        gates = self.gates * outputs

        def sequence(axis: str, size: int, internal: bool = False) -> Tensor:
            shape = self.input.steps, self.batch, size
            return Tensor(shape, "sequence", internal=internal, axes=("step", "batch", axis))

        public = {
            "x": sequence("feature", self.features),
            "y": sequence("unit", outputs),
            "w_ih": Tensor((gates, self.features), "weight", limit, axes=("gate", "feature")),
            "w_hh": Tensor((gates, self.units), "weight", limit, axes=("gate", "unit")),
            **dict.fromkeys(("b_ih", "b_hh"), Tensor((gates,), "bias", limit, axes=("gate",))),
        }
        return {
            **public,
            **{f"d{name}": tensor for name, tensor in public.items()},
            "lengths": Tensor((self.batch,), "integers", axes=("batch",)),
            **dict.fromkeys(("gates", "dgates", "dhidden"), sequence("gate", gates, internal=True)),
            **dict.fromkeys(("cells", "previous"), sequence("unit", outputs, internal=True)),
        }

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            return ("x", "lengths", "w_ih", "w_hh", "b_ih", "b_hh")
        if pass_ == "gradient":
            return ("dy", "lengths", "w_ih", "w_hh", *self.saved)
        return ("x", "previous", *self.writes("gradient")[1:])

    def writes(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "coefficient":
            return ("dw_ih", "dw_hh", "db_ih", "db_hh")
        names = ("y", "previous", *self.saved) if pass_ == "forward" else ("dx", "dgates", self.hidden_gradient)
        return tuple(dict.fromkeys(names))

    def flops(self, pass_: str) -> int:
        weights = len(self.reversals) * self.gates * self.units * (self.features + self.units)
        return 2 * self.input.steps * self.batch * weights

    def useful_flops(self, pass_: str) -> int:
        return self.flops(pass_) // (self.input.steps * self.batch) * (self.tokens or 0)

    def terms(self, pass_: str) -> int:
        if pass_ == "coefficient":
            return self.input.steps * self.batch
        return self.features + self.units if pass_ == "forward" else len(self.reversals) * self.gates * self.units

    def extra_roundings(self) -> float:
        return 16.0  # the gates' functions, and what is left of earlier steps' errors

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        sets, tensors = [HardData("saturated gates", self._saturated, roundings=_OF_A_SLOPE[pass_])], self.tensors()
        if not precision.operand_roundoff:  # float32's bound sees a single term as it is
            return sets
        if pass_ == "coefficient":
            few = few_terms("x", tensors["x"], ("step", "batch"), 2)
        else:
            few = self._single_weights("gate" if pass_ == "gradient" else None)
        return [*sets, *(replace(one, roundings=_OF_A_SLOPE[pass_]) for one in few)]

    def _single_weights(self, summed: str | None) -> list[HardData]:
        """Each sum has one weight, by default of a gate's row. More could make it chaotic. Biases are as large."""
        tensors = {name: self.tensors()[name] for name in ("w_ih", "w_hh")}
        lights = {name: Spotlight.on(one, [summed or one.axes[1]], 1) for name, one in tensors.items()}

        def change(turn: int, inputs: Arrays) -> Arrays:
            limit = tensors["w_hh"].limit
            biases = {name: inputs[name] / np.float32(limit) for name in ("b_ih", "b_hh")}
            return biases | {name: light.lit(inputs[name], turn, limit) for name, light in lights.items()}

        return max((light.in_turns("one weight in each sum", change) for light in lights.values()), key=len)

    def _saturated(self, inputs: Arrays) -> Arrays:
        """Biases up to where an exponential overflows. No state is kept for long, so errors do not pile up."""
        sizes = np.array([0, 0, 3, -3, 5, -5, 8, -8, 20, -20, 120, -120], np.float32)
        shifts = sizes[draws((len(self.reversals), self.gates, self.units), len(sizes))]
        if self.keeping_gate is not None:
            shifts[:, self.keeping_gate] = -np.abs(shifts[:, self.keeping_gate])
        shifts[:, self.tanh_gate, :2] = [120, -120][: self.units]  # however few the units are
        return {"b_ih": inputs["b_ih"] + shifts.reshape(-1)}

    def _split(self, values: np.ndarray, axis: int = -1) -> list[np.ndarray]:
        """A view for each direction."""
        return np.split(values, len(self.reversals), axis)

    def _forward(self, inputs: Arrays) -> Arrays:
        x, live = inputs["x"], within_lengths(self.input.steps, inputs["lengths"])[..., None]
        gates = (_rows(x) @ inputs["w_ih"].T + inputs["b_ih"]).reshape(*x.shape[:2], -1)
        y, previous, cells = (np.zeros(self.tensors()["y"].shape, x.dtype) for _ in range(3))
        weights, biases = self._split(inputs["w_hh"], 0), self._split(inputs["b_hh"])
        for side, reverse in enumerate(self.reversals):
            own_gates, own_y, own_previous, own_cells = (self._split(v)[side] for v in (gates, y, previous, cells))
            output = cell = np.zeros((self.batch, self.units), x.dtype)
            for t in range(len(x))[:: -1 if reverse else 1]:
                own_previous[t] = output * live[t]
                results = self.step(own_gates[t], output @ weights[side].T + biases[side], output, cell)
                own_gates[t], own_cells[t], own_y[t] = (values * live[t] for values in results)
                output, cell = own_y[t], own_cells[t]
        return {"y": y, "previous": previous, "gates": gates, "cells": cells}

    def _gradient(self, inputs: Arrays) -> Arrays:
        live = within_lengths(self.input.steps, inputs["lengths"])[..., None]
        dgates, dhidden = np.zeros_like(inputs["gates"]), np.zeros_like(inputs["gates"])
        for side, reverse in enumerate(self.reversals):
            own = {name: self._split(inputs[name])[side] for name in ("dy", *self.saved)}
            weights, own_dgates, own_dhidden = (
                self._split(inputs["w_hh"], 0)[side],
                *(self._split(values)[side] for values in (dgates, dhidden)),
            )
            later = carry = zeros = np.zeros((self.batch, self.units), dgates.dtype)
            for t in range(len(live))[:: 1 if reverse else -1]:
                before, saved = t + (1 if reverse else -1), {name: own[name][t] for name in self.saved}
                saved["cell_before"] = own["cells"][before] if "cells" in own and 0 <= before < len(live) else zeros
                results = self.step_back(own["dy"][t] + later, carry, saved)
                own_dgates[t], own_dhidden[t], carry = (values * live[t] for values in results)
                later = own_dhidden[t] @ weights
        dx = (_rows(dgates) @ inputs["w_ih"]).reshape(*live.shape[:2], -1)
        return {"dx": dx, "dgates": dgates, "dhidden": dhidden}

    def _coefficient(self, inputs: Arrays) -> Arrays:
        dgates, dhidden = _rows(inputs["dgates"]), _rows(inputs[self.hidden_gradient])
        sides = zip(self._split(dhidden), self._split(_rows(inputs["previous"])), strict=True)
        return {
            "dw_ih": dgates.T @ _rows(inputs["x"]),
            "dw_hh": np.concatenate([gradients.T @ previous for gradients, previous in sides]),
            "db_ih": dgates.sum(0),
            "db_hh": dhidden.sum(0),
        }

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        outputs = {"forward": self._forward, "gradient": self._gradient, "coefficient": self._coefficient}[pass_](
            inputs
        )
        return {name: outputs[name] for name in self.writes(pass_)}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        """A recurrence mixes its units' errors, so they are measured against one scale for all of a layer's."""
        size = {name: np.abs(values) for name, values in inputs.items()}
        live = within_lengths(self.input.steps, inputs["lengths"])[..., None].astype(np.float32)

        def everywhere(scale: float, names: tuple[str, ...]) -> Arrays:
            return {name: np.broadcast_to(live * np.float32(scale), size[name].shape).copy() for name in names}

        if pass_ == "forward":
            products = size["x"].mean() * size["w_ih"].sum(1).mean() + size["y"].mean() * size["w_hh"].sum(1).mean()
            return everywhere(max(1 + products, size.get("cells", live).max()), self.writes(pass_))
        names = self.writes("gradient")[1:]
        typical = (size["dgates"].sum() / live.sum() + size["dy"].mean()) / size["dgates"].shape[-1]
        terms = {name: size[name] + live * np.float32(typical) for name in names}
        if pass_ == "coefficient":
            return self._coefficient(size | terms | {"previous": size["previous"] + live * size["previous"].mean()})
        dx = (_rows(terms["dgates"]) @ size["w_ih"]).reshape(size["dx"].shape)
        return {"dx": dx} | everywhere(max(size["dgates"].max(), size["dy"].max()), names)


class Lstm(Recurrent):
    name: ClassVar[str] = "lstm"
    gates: ClassVar[int] = 4
    saved: ClassVar[tuple[str, ...]] = ("gates", "cells")
    tanh_gate: ClassVar[int] = 2
    keeping_gate: ClassVar[int | None] = 1

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return [
            *super().hard_data(pass_, precision),
            HardData("gates held open", self._held_open, roundings=_OF_A_SLOPE[pass_]),
        ]

    def _held_open(self, inputs: Arrays) -> Arrays:
        """Every other cell grows by one a step, upwards and downwards in turn."""
        shifts = np.zeros((len(self.reversals), self.gates, self.units), np.float32)
        shifts[:, :3, ::2] = 30
        shifts[:, self.tanh_gate, 2::4] = -30
        return {"b_ih": inputs["b_ih"] + shifts.reshape(-1)}

    def step(self, projected: np.ndarray, hidden: np.ndarray, output: np.ndarray, cell: np.ndarray) -> Triple:
        i, f, g, o = np.split(projected + hidden, 4, -1)
        i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
        cell = f * cell + i * g
        return np.hstack([i, f, g, o]), cell, o * np.tanh(cell)

    def step_back(self, dy: np.ndarray, carry: np.ndarray, saved: Arrays) -> Triple:
        (i, f, g, o), squashed = np.split(saved["gates"], 4, -1), np.tanh(saved["cells"])
        dc = carry + dy * o * (1 - squashed**2)
        slopes = [dc * g * i * (1 - i), dc * saved["cell_before"] * f * (1 - f), dc * i * (1 - g**2)]
        dgates = np.hstack([*slopes, dy * squashed * o * (1 - o)])
        return dgates, dgates, dc * f


class Gru(Recurrent):
    name: ClassVar[str] = "gru"
    gates: ClassVar[int] = 3
    saved: ClassVar[tuple[str, ...]] = ("gates", "cells", "previous")
    hidden_gradient: ClassVar[str] = "dhidden"
    tanh_gate: ClassVar[int] = 2
    keeping_gate: ClassVar[int | None] = 1

    def step(self, projected: np.ndarray, hidden: np.ndarray, output: np.ndarray, cell: np.ndarray) -> Triple:
        (xr, xz, xn), (hr, hz, hn) = np.split(projected, 3, -1), np.split(hidden, 3, -1)
        r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
        n = np.tanh(xn + r * hn)
        return np.hstack([r, z, n]), hn, (1 - z) * n + z * output

    def step_back(self, dy: np.ndarray, carry: np.ndarray, saved: Arrays) -> Triple:
        (r, z, n), dh = np.split(saved["gates"], 3, -1), dy + carry
        dn, dz = dh * (1 - z) * (1 - n**2), dh * (saved["previous"] - n) * z * (1 - z)
        dr = dn * saved["cells"] * r * (1 - r)
        return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z


class Rnn(Recurrent):
    name: ClassVar[str] = "rnn"
    gates: ClassVar[int] = 1
    saved: ClassVar[tuple[str, ...]] = ("gates",)

    def step(self, projected: np.ndarray, hidden: np.ndarray, output: np.ndarray, cell: np.ndarray) -> Triple:
        output = np.tanh(projected + hidden)
        return output, cell, output

    def step_back(self, dy: np.ndarray, carry: np.ndarray, saved: Arrays) -> Triple:
        dgates = dy * (1 - saved["gates"] ** 2)
        return dgates, dgates, carry
