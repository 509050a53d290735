"""Runs one step of a module, and hands each operator that it calls to a recording."""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn.attention.bias import CausalBias
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gpubench.backends.torch.modules import Model, gradients_aside, learning_from, results_in
from gpubench.importers.graph import FREE, Node
from gpubench.importers.pytorch.calls import Call, name_of
from gpubench.importers.pytorch.flops import may_hide_products, new_counter
from gpubench.importers.pytorch.meta import MetaDevice
from gpubench.importers.pytorch.recording import WHOLE, Recording

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_EXPORTS = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


class Trace(NamedTuple):
    nodes: list[Node]
    batch: int
    counted: dict[str, int]  # the FLOPs of each operator's products over the whole step, by PyTorch's counter
    has_guessed: bool  # what ran depended on choices that the meta device made up


def trace(model: Model, meta: MetaDevice | None = None) -> Trace:
    """With the backward pass, if the model trains and anything in it needs a gradient."""
    batch = next((len(tensor) for tensor in model.inputs if tensor.ndim), 1)
    recording, counter = Recording(model.module, model.inputs, batch, meta), new_counter()
    tracer = _Tracer(recording, counter)
    with ExitStack() as stack:
        stack.enter_context(_unfused())
        stack.enter_context(_naming(model.module, recording))
        stack.enter_context(_catching_composites(tracer))
        stack.enter_context(gradients_aside(model.learning))
        for mode in (*([meta.running()] if meta else []), counter, tracer, _Exports(recording)):
            stack.enter_context(mode)
        with torch.set_grad_enabled(model.trains):
            returned = model()
        for tensor in results_in(returned):
            recording.value(tensor).is_result = True
        if ends := learning_from(returned) if model.trains else []:
            with _disable_current_modes():
                arriving = [torch.ones_like(one) for one in ends]
            recording.is_in_backward = True
            torch.autograd.backward(ends, arriving)
            _mark_silent_passes(recording.nodes)
    _drop_unread_views(recording.nodes)
    counts = counter.get_flop_counts().get("Global", {})
    counted = {str(operator): flops for operator, flops in counts.items()}
    return Trace(recording.nodes, batch, counted, bool(meta and meta.has_guessed))


class _Tracer(TorchDispatchMode):
    """Autograd numbers its nodes as it makes them, which tells whose backward pass each later call is part of."""

    def __init__(self, recording: Recording, counter: Any) -> None:
        super().__init__()
        self._recording, self._counter = recording, counter
        self._owners: dict[int, Node] = {}
        self._next_number = torch.autograd._get_sequence_nr()
        self._inner: list[Call] | None = None  # the calls so far of the composite that is running

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a subclass of tensors then says what it really runs
        call = Call(function, args, kwargs or {})
        if _is_composite(function):  # in inference mode, where autograd has not taken it apart
            with self:
                return self.composite(function, *call.args, **call.kwargs)
        number, self._next_number = self._next_number, torch.autograd._get_sequence_nr()
        if number < self._next_number and torch.is_grad_enabled() and any(one.requires_grad for one in call.inputs):
            call.recorded = range(self._next_number - 1, self._next_number)
        before, began = self._counter.get_total_flops(), time.perf_counter()
        call.result = function(*call.args, **call.kwargs)
        call.counted, call.seconds = self._counter.get_total_flops() - before, time.perf_counter() - began
        if function.overloadpacket in self._counter.flop_registry:  # whose formulas take every operand to be dense
            call.is_unknown = any(one.layout != torch.strided for one in call.inputs)
        else:
            call.is_unknown = may_hide_products(function)
        self._enter(call)
        return call.result

    def composite(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator that PyTorch defines by others. One that is a layer is entered whole."""
        call = Call(function, args, kwargs)
        is_plain = all(type(one) in (torch.Tensor, torch.nn.Parameter) for one in call.inputs)
        if self._inner is not None or name_of(function) not in WHOLE or not is_plain:
            return function._op_dk(_COMPOSITE, *args, **kwargs)
        first = torch.autograd._get_sequence_nr()
        self._inner = calls = list[Call]()
        try:
            call.result = function._op_dk(_COMPOSITE, *args, **kwargs)
            if not all(one.is_view for one in calls):  # or a checkpoint had kept its result
                call.counted, call.seconds = sum(one.counted for one in calls), sum(one.seconds for one in calls)
                call.is_unknown = any(one.is_unknown for one in calls)
                call.recorded = range(first, torch.autograd._get_sequence_nr())
                calls = [call]
            return call.result
        finally:  # a checkpoint stops its recomputation by raising, which leaves the calls that were made
            self._inner = None
            with _disable_current_modes():
                for one in calls:
                    self._enter(one)

    def _enter(self, call: Call) -> None:
        if self._inner is not None:
            self._inner.append(call)
        elif (owner := self._owner()) and owner.backward:
            owner.backward.has_run = True
            owner.backward.counted += call.counted
            owner.backward.is_unknown |= call.is_unknown
            if not call.is_view:
                owner.backward.moved_bytes += sum(
                    one.numel() * one.element_size() for one in call.inputs + call.outputs
                )
            for tensor in call.outputs if not call.is_view else ():
                self._recording.value(tensor).is_data = True
        elif node := self._recording.add(call):
            self._owners |= dict.fromkeys(call.recorded, node)

    def _owner(self) -> Node | None:
        """The node whose backward pass is running. A recomputation has none, nor has the user's own backward."""
        running = torch._C._current_autograd_node() if self._recording.is_in_backward else None
        if running is None or torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True):
            return None
        return self._owners.get(running._sequence_nr())


class _Exports(TorchFunctionMode):
    """What another library does with an activation cannot be seen."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function in _EXPORTS
            and (value := self._recording.value(args[0])).is_data
            and value.dtype
            and value.size > 1
        ):
            self._recording.add_unknown("code outside PyTorch")
        return function(*args, **(kwargs or {}))


def _mark_silent_passes(nodes: list[Node]) -> None:
    """The backward pass of a sum or a copy calls nothing. It ran if it handed its gradient on to all that made it."""
    for node in nodes:
        if node.backward and not node.backward.has_run and node.kind in (*FREE, "add", "copy"):
            makers = [one.producer.backward for one in node.inputs if one.producer]
            node.backward.has_run = all(one.has_run for one in makers if one)


def _drop_unread_views(nodes: list[Node]) -> None:
    """Autograd makes one of each result that it saves, which must not seem to be another use of that result."""
    for node in reversed(nodes):
        if node.kind in FREE and not (node.output.readers or node.output.is_result):
            for value in node.inputs:
                value.readers.remove(node)


@cache
def _is_composite(function: Any) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
    return torch._C._dispatch_has_kernel(function.name()) and has(_COMPOSITE) and not has("CPU")


@contextmanager
def _catching_composites(tracer: _Tracer) -> Iterator[None]:
    """Autograd takes operators such as linear apart before a dispatch mode sees them, so they are caught first."""
    packets = [getattr(torch.ops.aten, name) for name in WHOLE]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    with torch.library._scoped_library("aten", "IMPL") as library:
        for function in filter(_is_composite, overloads):
            for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
                library.impl(function, partial(tracer.composite, function), key)
        yield


@contextmanager
def _naming(module: Any, recording: Recording) -> Iterator[None]:
    """Tells the recording which module is running. The hooks are global, so that the module gains none."""
    names, outer = {id(part): name for name, part in module.named_modules()}, list[str]()

    def enter(part: Any, *_: Any) -> None:
        outer.append(recording.place)
        recording.place = names.get(id(part), recording.place)

    def leave(*_: Any) -> None:
        recording.place = outer.pop()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield


@contextmanager
def _unfused() -> Iterator[None]:
    """Has PyTorch run operator by operator, on this thread."""

    def new_bias(kind: type, *_: Any, **__: Any) -> Any:
        with _disable_current_modes():  # under which a subclass of tensors cannot be constructed
            return torch.Tensor.__new__(kind)

    with ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.enter_context(patch.object(CausalBias, "__new__", new_bias))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield
