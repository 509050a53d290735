"""Fused attention on the CPU: tiles, slices and scratch memory."""

import math
from dataclasses import replace

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu import panels
from gpubench.backends.cpu.attention_tasks import AREAS, SETTINGS, forward, gradient
from gpubench.backends.cpu.simd import LANES
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, areas, launcher, record
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Attention, Case, Sequences

_TRIAL_FLOPS = 2e9
_TENSORS = "q k v table key_lengths sinks y lse dy dq dk dv"


class AttentionKernel(CpuKernel):
    """Vectors run across x query rows, which meet y keys at a time."""

    buffer_layout = PYTORCH
    extras = ("value_size", "key_lengths", "page", "softcap", "sinks", "shared_values")

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Attention)
        self._op, self._code = case.op, forward if case.pass_ == "forward" else gradient

    def space(self) -> dict[str, list[int]]:
        rows = round_up(self._op.steps * self._op.group, 16)
        return {
            "x": [x for x in (16, 32, 48, 64, 96, 128, 192) if x < 2 * rows],
            "y": [y for y in (48, 72, 96, 144, 192, 288) if y < max(2 * self._op.key_count, 49)],
        }

    def default_tile(self, given: Tile) -> Tile:
        wanted = {"x": 64, "y": 96}
        return {
            name: max(one for one in values if one <= wanted[name]) for name, values in self.space().items()
        } | given

    def impossible(self, tile: Tile) -> str | None:
        return "x must be a multiple of 16" if tile["x"] % 16 else None

    def trial_case(self) -> Case:
        """Heads are independent, so a few of them rank tiles as all do."""
        op = self._op
        heads = max(2 * self.device.units, math.ceil(_TRIAL_FLOPS / self.case.flops * op.batch * op.key_heads))
        if 2 * heads > op.batch * op.key_heads:
            return self.case
        return self._resized(heads, op.steps, round(op.key_counts.mean()), op.window)

    def miniature(self) -> Kernel | None:
        op = self._op
        steps = min(op.steps, 301)
        small = self._resized(2, steps, min(op.key_count, steps + 210), op.window and min(op.window, 150))
        return type(self)(small, self.device) if 4 * small.flops < self.case.flops else None

    def _resized(self, key_heads: int, steps: int, keys: int, window: int | None) -> Case:
        """One sequence, or two of unlike lengths if the op has lengths."""
        op, heads = self._op, key_heads * self._op.group
        fields: dict[str, object] = {"batch": 1, "heads": heads, "kv_heads": key_heads, "keys": keys, "window": window}
        if op.key_lengths:
            fields |= {"batch": 2, "key_lengths": ((keys + min(keys, steps)) // 2, keys)}
        source = Sequences(steps=steps, features=heads * op.head_size)
        return replace(self.case, op=op.model_copy(update=fields | {"input": source}))

    def functions(self) -> list[CFunction]:
        return [self._code, panels.multiply]

    @property
    def _padded(self) -> int:
        return int(round_up(max(self._op.head_size, self._op.value_features), LANES))

    def _scratch(self, tile: Tile) -> dict[str, int]:
        rows, padded = tile["x"], self._padded
        sizes = dict.fromkeys(AREAS.split(), rows * padded) | dict.fromkeys(("scores", "slopes"), rows * tile["y"])
        sizes |= dict.fromkeys(("dk", "dv"), self._op.key_count * padded * (self.case.pass_ != "forward"))
        return areas({name: 4 * size for name, size in sizes.items()})

    def workspace_bytes(self, tile: Tile) -> int:
        return self.threads * self._scratch(tile)["end"]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, scratch = self._op, self._scratch(tile)
        blocks, heads = ceil_div(op.steps * op.group, tile["x"]), op.batch * op.key_heads
        settings = record(
            SETTINGS,
            **{name: buffers.get("k" if name == "v" and op.shared_values else name) for name in _TENSORS.split()},
            steps=op.steps,
            keys=op.key_count,
            size=op.head_size,
            padded=self._padded,
            value_size=op.value_features,
            value_pitch=op.head_size if op.shared_values else op.value_features,
            key_heads=op.key_heads,
            group=op.group,
            before=op.reach[0],
            after=op.reach[1],
            page=op.page,
            entries=op.pages_each,
            block_rows=tile["x"],
            block_keys=tile["y"],
            blocks=blocks,
            multiply=panels.multiply(),
            scratch=buffers["workspace"],
            scratch_bytes=scratch["end"],
            scale=op.head_size**-0.5,
            softcap=op.softcap,
            at=tuple(scratch[name] for name in AREAS.split()),
        )
        return launcher([self.stage(self._code(), settings, heads * blocks if self._code is forward else heads)])


KERNELS = {"attention": AttentionKernel}
