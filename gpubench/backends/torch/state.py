"""Undoes what a run of a module changes in it and in its inputs, so that every run does the same work."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

# Copying every weight would double a large model, so only the smallest are watched, up to this much.
# No step's work depends on the others' values.
_WATCHED_WEIGHT_BYTES = 2**30
_MUTABLE = (dict, list, set, deque)


def reachable(root: Any) -> Iterator[Any]:
    """The tensors and containers under an object, each once and in order. An object's attributes are a dict."""
    seen, pending = set(), [root]
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, (torch.Tensor, *_MUTABLE)):
            yield one
        if isinstance(one, (tuple, *_MUTABLE)):
            pending += reversed(list(one.values() if isinstance(one, dict) else one))
        elif _has_state(one):
            pending.append(vars(one))


def _has_state(one: Any) -> bool:
    """A module, or an object of the user's or a library's such as a cache. Not Python's or PyTorch's machinery."""
    if isinstance(one, torch.nn.Module | SimpleNamespace):
        return True
    package = type(one).__module__.partition(".")[0]
    is_machinery = package == "torch" or package in sys.stdlib_module_names or isinstance(one, torch.Tensor | type)
    return hasattr(one, "__dict__") and not is_machinery


def _items(container: Any) -> list[Any]:
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


class Snapshot:
    def __init__(self, root: Any) -> None:
        found = list(reachable(root))
        self._containers = [(one, _items(one)) for one in found if not isinstance(one, torch.Tensor)]
        plain = (one for one in found if type(one) in (torch.Tensor, torch.nn.Parameter))
        dense = [one for one in plain if one.layout == torch.strided and not (one.is_meta or one.is_quantized)]
        self._tensors, weight_bytes = [], 0
        for tensor in sorted(dense, key=lambda one: one.nbytes):
            weight_bytes += tensor.nbytes if (is_weight := isinstance(tensor, torch.nn.Parameter)) else 0
            if not is_weight or weight_bytes <= _WATCHED_WEIGHT_BYTES:
                self._tensors.append((tensor.detach(), tensor.detach().clone()))

    def undoing(self) -> Callable[[], None]:
        """A function that puts back whatever has changed by now, and touches nothing else."""
        containers = [(one, items) for one, items in self._containers if [*map(id, _items(one))] != [*map(id, items)]]
        boxes = [(now, old, box) for now, old in self._tensors if (box := _changed_box(now, old)) is not None]
        changed, former = [now[box] for now, _, box in boxes], [old[box].clone() for _, old, box in boxes]

        def undo() -> None:
            for container, items in containers:
                container.clear()
                fill = container.extend if isinstance(container, list | deque) else container.update
                fill(zip(items[::2], items[1::2], strict=True) if isinstance(container, dict) else items)
            if changed:
                with torch.inference_mode():  # in which a cache may have been made
                    torch._foreach_copy_(changed, former)

        return undo


def _changed_box(now: Any, old: Any) -> tuple[slice, ...] | None:
    """The least part of a tensor that holds its changes: of a cache, the new step's place."""
    if torch.equal(now, old) or not (differs := (now != old) & ~(now.isnan() & old.isnan())).any():
        return None
    along = (differs.movedim(axis, 0).reshape(size, -1).any(1).nonzero() for axis, size in enumerate(now.shape))
    return tuple(slice(int(places[0]), int(places[-1]) + 1) for places in along)
