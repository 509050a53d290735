"""Holds the layers and gaps of a traced step to PyTorch's own count of its products."""

from fractions import Fraction

from gpubench.errors import Refusal
from gpubench.importers.graph import Node, is_forward_only
from gpubench.importers.pytorch.tracer import Trace
from gpubench.ops import PASSES, Attention, Matmul, Op
from gpubench.ops.recurrent import Recurrent
from gpubench.ops.weighted import Weighted


def passes_run(node: Node, op: Op) -> tuple[str, ...]:
    """Those that autograd ran. A product's are its own; any other layer has run backward if a part of it has."""
    if is_forward_only(op):  # whose backward pass is left out
        return ("forward",)
    runs = [part.backward for part in node.group if part.backward and part.backward.has_run]
    if isinstance(op, Weighted | Matmul):  # a gradient may have passed through a view of its weights and no further
        runs = [run for run in runs if run is node.backward and (run.counted or _has_a_vector(node))]
    ran = {name for run in runs for name in run.passes}
    if ran and "coefficient" not in op.all_passes():
        ran = {"gradient"}
    return tuple(name for name in PASSES if name in op.all_passes() and name in {"forward", *ran})


def reconcile(trace: Trace) -> None:
    """Raises Refusal, naming the op, where the FLOPs differ by more than a mask or a router explains."""
    entered = 0
    for node in (node for node in trace.nodes if not node.is_absorbed):
        forward = sum(part.counted or 0 for part in node.group)
        backward = sum(part.backward.counted for part in node.group if part.backward)
        entered += forward + backward
        if all(part.counted is not None for part in node.group if part.product_flops is not None):
            _require_equal(node, "forward", _claimed_forward(node, forward), forward)
            if node.op and not is_forward_only(node.op) and not _is_loosely_counted(node.op, node, backward):
                _require_equal(node, "backward", _claimed(node, set(passes_run(node, node.op)) - {"forward"}), backward)
    has_unknown = any(node.counted is None and node.product_flops == 0 for node in trace.nodes)
    if (total := sum(trace.counted.values())) != entered and not has_unknown:
        raise Refusal(
            f"PyTorch counts {total:,} FLOPs in {', '.join(trace.counted)}, but the import accounts for {entered:,}"
        )


def _claimed(node: Node, passes: set[str]) -> Fraction:
    """The FLOPs of its layers' products, with what a mask spares put back."""
    products = [op for op in (*node.stacked, node.op) if op and op.is_product]
    return sum(op.flops(name) for op in products for name in passes) / node.share


def _claimed_forward(node: Node, counted: int) -> Fraction:
    if node.op:
        return _claimed(node, {"forward"})
    return Fraction(node.gap.flops if node.gap else node.product_flops or 0) / node.share if counted else Fraction(0)


def _is_loosely_counted(op: Op, node: Node, counted: int) -> bool:
    """Whether a layer's backward passes rightly have more FLOPs than PyTorch counts.

    A fused attention works its scores out again and gives all three gradients. A recurrent layer runs all of its
    steps alike. And PyTorch forms a vector's outer product by multiplying, which it does not count.
    """
    most = _claimed(node, set(op.all_passes()) - {"forward"})
    return (isinstance(op, Attention | Recurrent) or _has_a_vector(node)) and counted <= most


def _has_a_vector(node: Node) -> bool:
    """Whether either side of a product has one axis. A bias does not count."""
    sides = node.inputs[:2] if node.label in ("linear", "convolution") else node.inputs[-2:]
    return any(len(one.shape or ()) == 1 for one in sides)


def _require_equal(node: Node, direction: str, claimed: Fraction, counted: int) -> None:
    if claimed != counted:
        read_as = node.op.name if node.op else node.gap.what if node.gap else "left out"
        raise Refusal(
            f"{node.label} in '{node.name or 'the model'}' was read as {read_as} with {round(claimed):,} FLOPs "
            f"{direction}, but PyTorch counts {counted:,}. No suite was made, since its work would be wrong"
        )
