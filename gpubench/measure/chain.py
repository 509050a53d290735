"""Carries each layer's device outputs to its neighbours, so that they are checked on what they would really get."""

from collections import defaultdict

import numpy as np

from gpubench.measure.data import seeded, with_scales
from gpubench.ops import Arrays, Case


class Chain:
    def __init__(self, images: np.ndarray | None) -> None:
        self._layers: dict[int, Arrays] = defaultdict(dict)
        # By a layer's place: what the layer before gave it, and what the layer after gave back.
        self._inputs: dict[int, np.ndarray] = {} if images is None else {0: images}
        self._gradients: dict[int, np.ndarray] = {}

    def inputs(self, place: int, case: Case) -> Arrays:
        """All that is known of the layer. What no neighbour gives is seeded."""
        known, tensors, ports = self._layers[place], case.op.tensors(), case.op.ports
        self._layers.pop(place + 1, None)  # the later layers are done with
        for name, arrived in ((ports.input, self._inputs), (ports.output_gradient, self._gradients)):
            if place in arrived and name in tensors:
                known[name] = arrived.pop(place).reshape(tensors[name].shape)
        known |= seeded(case, [name for name in case.inputs if name not in known])
        return with_scales(case, known)

    def record(self, place: int, case: Case, outputs: Arrays) -> None:
        """A tf32 kernel gives float32, and its neighbour gets that rounded to tf32, as its own seeded inputs are."""
        kept = {
            name: array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)
            for name, array in outputs.items()
        }
        self._layers[place] |= kept
        ports, as_operand = case.op.ports, case.precision.operands.round
        if ports.output in kept:
            self._inputs[place + 1] = as_operand(kept[ports.output])
        if ports.input_gradient in kept:
            self._gradients[place - 1] = as_operand(kept[ports.input_gradient])
