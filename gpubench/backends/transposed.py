"""A transposed convolution as a pass of its mirror. A backward pass first applies the ReLU's mask."""

from gpubench.backends import Kernel, Tile
from gpubench.backends.product import round_up
from gpubench.backends.rows import Elements, Segments
from gpubench.backends.tiles import Each, TileTable
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, ConvTranspose
from gpubench.ops.activation import FUNCTIONS

# What the mirror's tensors are called in the layer.
NAMES = {"x": "dy", "dy": "x", "y": "dx", "dx": "y", "w": "w", "dw": "dw"}


class Transposed(Kernel):
    """Its tiles are the mirror's. The workspace has the mirror's own, and then dy with the ReLU's mask applied."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, ConvTranspose)
        op, size, is_forward = case.op, case.op.tensors()["y"].size, case.pass_ == "forward"
        self.op = op
        pass_ = {"forward": "gradient", "gradient": "forward"}.get(case.pass_, case.pass_)
        self.mirror = self.kernel_of(Case(op.mirror, pass_, case.dtype))
        self.mask = Elements(FUNCTIONS.index("relu"), True, size, size) if op.relu and not is_forward else None
        self.sums = Segments(op.filters, size // op.filters, op.filters, 1) if "db" in case.outputs else None

    def kernel_of(self, case: Case) -> Kernel:
        """This backend's kernel for the mirror convolution's case."""
        raise NotImplementedError

    def space(self) -> dict[str, list[int]]:
        return self.mirror.space()

    def default_tile(self, given: Tile) -> Tile:
        return self.mirror.default_tile(given)

    def impossible(self, tile: Tile) -> str | None:
        return self.mirror.impossible(tile)

    def cost(self, tile: Tile) -> float:
        return self.mirror.cost(tile)

    def costs(self, tiles: TileTable) -> Each:
        return self.mirror.costs(tiles)

    def masked_at(self, tile: Tile) -> int:
        return int(round_up(self.mirror.workspace_bytes(tile), 256))

    def workspace_bytes(self, tile: Tile) -> int:
        masked = self.mask.size * self.case.precision.operands.itemsize if self.mask else 0
        return self.masked_at(tile) + int(round_up(masked, 256))
