"""The order in which a kernel keeps the axes of its buffers."""

from dataclasses import dataclass

from gpubench.ops import Tensor


@dataclass(frozen=True)
class Layout:
    """Axes by name, slowest first. A tensor whose axes are all among them is stored so, and any other as in PyTorch."""

    axes: tuple[str, ...] = ()

    def order(self, tensor: Tensor) -> tuple[int, ...]:
        """For each of the buffer's axes, which of the tensor's it is."""
        if tensor.axes and {*tensor.axes} <= {*self.axes}:
            return tuple(tensor.axes.index(axis) for axis in self.axes if axis in tensor.axes)
        return tuple(range(len(tensor.shape)))

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape[axis] for axis in self.order(tensor))


class _BatchLast(Layout):
    """Images are [channel, row, column, batch], sequences [feature, step, batch], and weights [taps, input, output].

    It goes by a tensor's role, since it is also for the ops of plugins, whose axes need no names.
    """

    def order(self, tensor: Tensor) -> tuple[int, ...]:
        axes = super().order(tensor)
        if tensor.role == "sequence":
            return (*axes[2:], *axes[:2])
        if tensor.role == "weight":
            return (*axes[2:], *axes[1::-1])
        return (*axes[1:], *axes[:1]) if tensor.role in ("activation", "index") else axes


PYTORCH, BATCH_LAST = Layout(), _BatchLast()
