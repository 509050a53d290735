"""LSTM, GRU and RNN layers through PyTorch's modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from gpubench.backends import Tile
from gpubench.backends.torch.autograd import AutogradKernel
from gpubench.backends.torch.vendor import Tensors
from gpubench.ops import Recurrent


class TorchRecurrent(AutogradKernel):
    """Unequal lengths are either packed, or run padded and masked. A lone reverse direction is run on flipped input."""

    @property
    def op(self) -> Recurrent:
        assert isinstance(self.case.op, Recurrent)
        return self.case.op

    @property
    def _is_ragged(self) -> bool:
        return self.op.tokens != self.op.batch * self.op.input.steps

    def space(self) -> dict[str, list[int]]:
        return {"packed": [0, 1]} if self._is_ragged else {}

    def flags(self) -> list[str]:
        return [] if self.case.pass_ == "forward" else ["joint"]

    def _module(self, tensors: Tensors, sides: list[int], learns: bool) -> Any:
        op = self.op
        kind = getattr(torch.nn, op.name.upper())
        module = kind(op.features, op.units, bidirectional=len(sides) == 2, device=tensors["x"].device).requires_grad_(
            False
        )
        values = [tensors[name].chunk(len(op.reversals))[side] for side in sides for name in op.reads("forward")[2:]]
        for parameter, value in zip(module.parameters(), values, strict=True):
            parameter.copy_(value)
        return module.requires_grad_(learns)

    def layer(self, tile: Tile, tensors: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        op, lengths, packed, ragged = self.op, tensors["lengths"].long(), tile.get("packed"), self._is_ragged
        time, host_lengths = torch.arange(op.input.steps, device=lengths.device)[:, None], lengths.cpu()
        live = (time < lengths)[..., None]
        mirror = torch.where(time < lengths, lengths - 1 - time, time) * op.batch + torch.arange(
            op.batch, device=lengths.device
        )
        together = len(op.reversals) == 2 and (packed or not ragged)
        groups = [[0, 1]] if together else [[side] for side in range(len(op.reversals))]
        modules = [(self._module(tensors, sides, learns), op.reversals[sides[0]]) for sides in groups]

        def flipped(values: Any) -> Any:
            return values.flatten(0, 1).index_select(0, mirror.flatten()).view_as(values)

        def run(module: Any, x: Any) -> Any:
            if packed:
                y = module(pack_padded_sequence(x, host_lengths, enforce_sorted=False))[0]
                return pad_packed_sequence(y, total_length=op.input.steps)[0]
            return module(x)[0] * live if ragged else module(x)[0]

        def forward(x: Any) -> Any:
            ys = [flipped(run(module, flipped(x))) if reverse else run(module, x) for module, reverse in modules]
            return ys[0] if len(ys) == 1 else torch.cat(ys, 2)

        return forward, [parameter for module, _ in modules for parameter in module.parameters()]


KERNELS = dict.fromkeys(("lstm", "gru", "rnn"), TorchRecurrent)
