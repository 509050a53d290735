"""conv_transpose on the CPU."""

import math
from typing import Any

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu.elementary import larger
from gpubench.backends.cpu.elementwise import element_stage
from gpubench.backends.cpu.products import convolution
from gpubench.backends.cpu.rowwise import sums_stage
from gpubench.backends.cpu.simd import LANES, floats, load_some, splat, store_some
from gpubench.backends.cpu.tasks import CpuKernel, StagedKernel, launcher, record, record_type, task
from gpubench.backends.kernel import Build
from gpubench.backends.transposed import NAMES, Transposed
from gpubench.ops import Case

_SETTINGS = record_type("y b length", "floor")


@task(_SETTINGS)
def _add_bias(s: Any, channel: int, thread: int) -> None:
    y, bias, end = floats(s.y), splat(floats(s.b)[channel] if s.b else 0), (channel + 1) * s.length
    for at in range(channel * s.length, end, LANES):
        store_some(y, at, larger(splat(s.floor), load_some(y, at, end - at) + bias), end - at)


class TransposedKernel(Transposed, CpuKernel):
    mirror: StagedKernel

    def kernel_of(self, case: Case) -> Kernel:
        return convolution(case, self.device)

    def builds(self, tile: Tile) -> list[Build]:
        return self.mirror.builds(tile)

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        arrays, stages = dict(buffers), []
        if self.mask:
            arrays["dy"] = buffers["workspace"][self.masked_at(tile) :][: buffers["dy"].nbytes].view(
                buffers["dy"].dtype
            )
            stages.append(element_stage(self, self.mask, [buffers["y"], None, buffers["dy"], None, arrays["dy"], None]))
        renamed = {name: arrays[NAMES[name]] for name in self.mirror.case.tensors}
        stages += self.mirror.stages(tile, renamed | {"workspace": buffers["workspace"]})
        if self.case.pass_ == "forward" and (self.op.bias or self.op.relu):
            given = {"y": buffers["y"], "b": buffers.get("b"), "floor": 0 if self.op.relu else -math.inf}
            settings = record(_SETTINGS, length=buffers["y"].size // self.op.filters, **given)
            stages.append(self.stage(_add_bias(), settings, self.op.filters))
        if self.sums:
            stages.append(sums_stage(self, self.sums, arrays["dy"], buffers["db"]))
        return launcher(stages)


KERNELS = {"conv_transpose": TransposedKernel}
