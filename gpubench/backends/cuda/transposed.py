"""conv_transpose on the GPU."""

from dataclasses import replace

from gpubench.backends import Kernel, Tile, kernel_for
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.elementwise import element_call
from gpubench.backends.cuda.grouped import GroupedKernel
from gpubench.backends.cuda.product import TiledProduct
from gpubench.backends.cuda.program import Call, CudaKernel
from gpubench.backends.cuda.rowwise import SegmentPlan
from gpubench.backends.transposed import NAMES, Transposed
from gpubench.ops import Case


class TransposedKernel(Transposed, CudaKernel):
    """The forward pass's bias and ReLU are the product's own epilogue."""

    is_generic = True
    mirror: TiledProduct | GroupedKernel

    def kernel_of(self, case: Case) -> Kernel:
        mirror = kernel_for(type(self).__module__.rpartition(".")[2], case, self.device)
        assert isinstance(mirror, TiledProduct | GroupedKernel)
        if self.case.pass_ == "forward":
            mirror.add_epilogue(self.op.bias, self.op.relu)
        return mirror

    def _summing(self) -> SegmentPlan | None:
        return SegmentPlan.of(self.case, self.sums, 4, 128) if self.sums else None

    def workspace_bytes(self, tile: Tile) -> int:
        summing = self._summing()
        return super().workspace_bytes(tile) + (8 * summing.blocks if summing else 0)

    def calls(self, tile: Tile) -> list[Call]:
        dy: str | int = self.masked_at(tile) if self.mask else "dy"
        calls = [element_call(self.case, self.mask, ["y", None, "dy", None, dy, None])] if self.mask else []
        if summing := self._summing():
            start, tensors = super().workspace_bytes(tile), [None, None, None, None, dy, None, None, None, None, None]
            calls += [summing.call(tensors, start, sums_only=True), summing.sums(start, ["db"])]
        names: dict[str, str | int] = {**NAMES, "b": "b", "x": dy}
        return calls + [
            replace(call, arguments=[names[one] if isinstance(one, str) else one for one in call.arguments])
            for call in self.mirror.calls(tile)
        ]


KERNELS = {"conv_transpose": Listed("simt", lambda case: TransposedKernel)}
