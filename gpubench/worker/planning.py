"""In the worker: whether a kernel can run a case, from which tile it starts, and which others are worth a trial."""

import numpy as np

from gpubench.backends import Kernel, Tile
from gpubench.backends.tiles import TileTable
from gpubench.devices import Device
from gpubench.devices.memory import free_host_bytes
from gpubench.errors import InputError
from gpubench.measure.bench import device_bytes
from gpubench.measure.evaluation import host_bytes
from gpubench.suite.limits import SEARCH_SPACE
from gpubench.tuning.effort import WORTH_A_TRIAL
from gpubench.units import size_text, tile_text
from gpubench.worker.replies import Candidates, Plan, Skipped
from gpubench.worker.requests import MakePlan

_MOST_STARTS = 200  # combinations of a suite's search among which the starting tile is chosen


def shortage(kernel: Kernel, tile: Tile, device: Device) -> str | None:
    """Why the case does not fit in memory, if it does not."""
    on_device = device_bytes(kernel, tile)
    on_host = 0 if kernel.case.op.is_probe else host_bytes(kernel.case)
    if device.shares_host_memory:
        needs = [(on_device + on_host, device.free_bytes(), "memory with its references")]
    else:
        needs = [
            (on_device, device.free_bytes(), "GPU memory"),
            (on_host, free_host_bytes(), "host memory for its references"),
        ]
    for needed, free, what in needs:
        if needed > free:
            return f"needs {size_text(needed)} of {what}, but {size_text(free)} is free; use a smaller --batch"
    return None


def _check_declarations(kernel: Kernel) -> None:
    place, tensors = f"--plugin: kernel {kernel.name}", kernel.case.op.tensors()
    if unknown := [name for name in kernel.constant if name not in tensors]:
        raise InputError(f"{place}: constant: there is no tensor '{unknown[0]}'; it reads {', '.join(kernel.inputs)}")
    listed = {*kernel.buffer_layout.axes}
    if listed and not any(len(tensor.axes) > 1 and {*tensor.axes} <= listed for tensor in tensors.values()):
        named = "; ".join(f"{name} has {', '.join(one.axes) or 'no names'}" for name, one in kernel.inputs.items())
        raise InputError(f"{place}: layout: it must list all of some tensor's axes: {named}")


def _cheapest_possible(kernel: Kernel, space: dict[str, list[int]]) -> Tile | None:
    tiles = TileTable.of(space, SEARCH_SPACE)
    costs = kernel.costs(tiles)
    return tiles.tile(int(np.argmin(costs))) if np.isfinite(costs).any() else None


def _objection(kernel: Kernel, device: Device, tile: Tile, default: Tile) -> str | None:
    """Why a tile from a suite or a result cannot be used. Its values may lie outside the space, if they are sizes."""
    space = kernel.space()
    if tile.keys() != default.keys() or any(value < min(1, *space[name]) for name, value in tile.items()):
        return "it has other parameters"
    return kernel.impossible(tile) or shortage(kernel, tile, device)


def plan(kernel: Kernel, device: Device, request: MakePlan) -> Plan | Skipped:
    suggested, ranges, reused = request.suggested, request.ranges, request.reused
    if not kernel.reads_its_formats or kernel.lacks():
        return Skipped(kernel.unsupported() or "")
    if kernel.case.op.is_probe and (reason := kernel.unsupported()):  # more memory would not help it
        return Skipped(reason)
    _check_declarations(kernel)
    default, space, notes = kernel.default_tile({}), kernel.space(), []
    if too_large := shortage(kernel, default, device):
        return Skipped(too_large, too_large=True)
    if reason := kernel.unsupported():
        return Skipped(reason)
    if reason := kernel.impossible(default):  # a plugin's default is just its first values, whatever the case
        if (instead := _cheapest_possible(kernel, space)) is None:
            return Skipped(f"none of its tiles can run this case: {reason}")
        default = instead
    if (suggested or ranges) and not (kernel.follows_suite and {*suggested, *ranges} <= {*space}):
        notes.append("the suite's tiles describe the float32 GPU kernels, so this kernel started from its default")
        suggested, ranges = {}, {}
    if ranges and not all(default[name] in values for name, values in ranges.items()):
        allowed = [kernel.default_tile(given) for given in TileTable.of(ranges, _MOST_STARTS)]
        possible = [tile for tile in allowed if not kernel.impossible(tile)]
        if possible:
            default = min(possible, key=kernel.cost)
        else:
            notes.append(
                f"no tile in the suite's search can run ({kernel.impossible(allowed[0])}), so it was set aside"
            )
            ranges = {}
    start, source = default, "default"
    pinned = {name: values[0] for name, values in ranges.items() if len(values) == 1}
    offers = [(kernel.default_tile(pinned | suggested), "suite")] if suggested else []
    if reused is not None:
        offers.append((reused, "file"))
    for tile, origin in offers:
        if reason := _objection(kernel, device, tile, default):
            notes.append(f"the {origin}'s tile {tile_text(tile)} was not used: {reason}")
        else:
            start, source = {name: tile[name] for name in default}, origin
    return Plan(
        start=start,
        start_source=source,
        default=default,
        space=space | ranges,
        trial_case=kernel.trial_case(),
        narrowed=tuple(ranges),
        notes=(*notes, *kernel.notes()),
        fingerprint=kernel.fingerprint(),
        origin=kernel.origin,
        constant=tuple(name for name in kernel.constant if name in kernel.inputs),
        follows=kernel.follows,
    )


def candidates(kernel: Kernel, chosen: Plan) -> Candidates:
    """The tiles worth a trial, cheapest first. Each possible combination that a suite lists is kept."""
    tiles = TileTable.of(chosen.space, SEARCH_SPACE)
    costs = kernel.costs(tiles)
    order = np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]
    tiles, costs = tiles.take(order), costs[order]
    combination = np.zeros(len(tiles), np.int64)  # numbers the tiles by their values of the suite's parameters
    for name in chosen.narrowed:
        values, level = np.unique(tiles[name], return_inverse=True)
        combination = np.unique(combination * len(values) + level, return_inverse=True)[1]
    cheapest = costs[np.unique(combination, return_index=True)[1]]
    worthwhile = costs <= WORTH_A_TRIAL * cheapest[combination]
    return Candidates(tiles.take(worthwhile), costs[worthwhile])
