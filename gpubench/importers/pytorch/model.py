"""From a module to what is found in it: trace, fuse, reconcile and tally."""

import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpubench.backends.torch.modules import Model, load_model
from gpubench.backends.torch.state import Snapshot
from gpubench.errors import Refusal
from gpubench.importers.expert_loops import join_expert_loops
from gpubench.importers.experts import join_experts
from gpubench.importers.flow import Flow, has_a_matrix
from gpubench.importers.found import OTHER_CELL, Found
from gpubench.importers.fusion import fuse
from gpubench.importers.graph import Node
from gpubench.importers.pytorch.calls import memory_of
from gpubench.importers.pytorch.meta import MetaDevice
from gpubench.importers.pytorch.reconcile import passes_run, reconcile
from gpubench.importers.pytorch.tracer import Trace, trace
from gpubench.importers.tally import tally
from gpubench.ops import Moe, Op

_NEEDS_VALUES = " (what it runs depends on values that the meta device lacks; build it on the CPU, in a function)"


def read_module(source: str, trains: bool | None = None) -> Found:
    """Reads a module as layers: by default a training step if it is in training mode, else its forward pass."""
    with explaining("running it"):
        model, meta = _loaded(source)
        model = model if trains is None else model._replace(trains=trains)
        before = Snapshot(model)
        try:
            traced = trace(model, meta)
        finally:
            before.undoing()()
    found = recognised(traced, model.module.parameters())
    tally(traced.nodes, found, traced_passes)
    found.has_values = meta is None
    if model.trains and not any(node.backward and node.backward.has_run for node in traced.nodes):
        found.note("None of its results needs a gradient, so this is its forward pass.")
    elif trains is None and model.trains:
        found.note(
            "This is a training step; call .eval() on it, or import with --mode inference, for the forward pass."
        )
    elif trains is None:
        found.note("This is its forward pass; import with --mode training for a training step.")
    return found


def recognised(traced: Trace, parameters: Iterable[Any], skips_idle_experts: bool = False) -> Found:
    """Gives the nodes their ops. ValueError if those and the rest do not add up to the work that was traced."""
    found = Found(is_model=True, parameters=_count(parameters))
    join_experts(traced.nodes, traced.batch, skips_idle_experts, found)
    join_expert_loops(traced.nodes, traced.batch, found)
    fuse(traced.nodes, traced.batch, found)
    if traced.has_guessed:
        _require_only_experts_guessed(Flow(traced.nodes))
    if any(node.op and node.label == "rnn_relu" for node in traced.nodes):
        found.note(OTHER_CELL)
    reconcile(traced)
    return found


def _require_only_experts_guessed(flow: Flow) -> None:
    """A moe's size does not depend on which experts were chosen. Anything else might."""
    chosen = [one for node in flow.nodes if node.kind == "topk" for one in flow.downstream(node) if has_a_matrix(one)]
    if not chosen or not all(isinstance(node.op, Moe) for node in chosen):
        raise Refusal(f"it does more with a topk than choose experts{_NEEDS_VALUES}")


def traced_passes(node: Node, op: Op) -> tuple[str, ...] | None:
    return None if set(run := passes_run(node, op)) == set(op.passes) else run


@contextmanager
def explaining(doing: str) -> Iterator[None]:
    """Turns whatever a model's code raises into a ValueError."""
    try:
        yield
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        if operator := _higher_order(error):
            raise ValueError(f"it calls {operator}, whose work cannot be traced; use plain operators there") from None
        cause = " ".join(str(error).split())[:400]
        if "meta tensor" in cause.lower() or "data-independent" in cause:
            cause += _NEEDS_VALUES
        raise ValueError(f"{doing} raised {type(error).__name__}: {cause}") from None


def _higher_order(error: BaseException) -> str | None:
    """The operator that takes functions as arguments in which the error arose, by the name that the model calls."""
    for frame in traceback.extract_tb(error.__traceback__):
        if Path(frame.filename).match("torch/nn/attention/flex_attention.py"):
            return "flex_attention"
        if Path(frame.filename).match("torch/_higher_order_ops/*.py"):
            return f"torch.{Path(frame.filename).stem}"
    return None


def _loaded(source: str) -> tuple[Model, MetaDevice | None]:
    """A model on the meta device is built again, so that the values of its masks and positions can be followed."""
    model = load_model(source)
    if not any(tensor.is_meta for tensor in (*model.module.parameters(), *model.inputs)):
        return model, None
    meta = MetaDevice()
    with meta.running():
        return load_model(source), meta


def _count(parameters: Iterable[Any]) -> int:
    """Each number once, however many parameters share its memory."""
    views, room = defaultdict[int, set[tuple[int, int]]](set), {}
    for parameter in parameters:
        memory = memory_of(parameter)
        is_dense = memory is not parameter
        views[id(memory)].add((parameter.storage_offset() if is_dense else 0, parameter.numel()))
        room[id(memory)] = memory.nbytes() // parameter.element_size() if is_dense else parameter.numel()
    return sum(min(sum(size for _, size in each), room[memory]) for memory, each in views.items())
