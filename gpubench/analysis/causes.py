"""The likely reason why a case takes the time that it does, and what to try."""

import math
from typing import NamedTuple

from gpubench.results.table import Row

_AT_THE_ROOF = 0.75
_WASTEFUL = 0.8  # the share of tiles, or of a grid's waves, that has to be used
_LOW_OCCUPANCY = 0.25


class Cause(NamedTuple):
    name: str
    evidence: str
    advice: str


def _of_the_grid(case: Row) -> list[Cause]:
    usage, units, causes = case["usage"], case["header"].device.units, []
    if usage is None:
        return []
    if usage.local_bytes:
        evidence = f"{usage.local_bytes:,} bytes a thread are in local memory"
        causes.append(Cause("spills", evidence, "a smaller x or y, which needs fewer registers"))
    if usage.blocks and usage.blocks < _WASTEFUL * units:
        evidence = f"{usage.blocks:,} blocks for {units} multiprocessors"
        causes.append(Cause("too few blocks", evidence, "a smaller tile, more waves of split-K, or a larger batch"))
    elif usage.blocks:
        # A multiprocessor's blocks share its arithmetic, so what counts is how evenly they are dealt out.
        waves = usage.blocks / units
        if waves < _WASTEFUL * math.ceil(waves):
            evidence = f"{usage.blocks:,} blocks are {waves:.2f} waves over {units} multiprocessors"
            causes.append(Cause("a part-filled last wave", evidence, "a tile or batch that makes whole waves"))
    if usage.occupancy < _LOW_OCCUPANCY:
        evidence = f"{usage.occupancy:.0%}, with {usage.registers} registers and {usage.shared_bytes:,} shared bytes"
        advice = "a smaller tile or fewer stages, so that more warps hide latency"
        causes.append(Cause("low occupancy", evidence, advice))
    return causes


def causes_of(case: Row) -> list[Cause]:
    """The likely reasons for the time of a row with its rates, the likeliest first. There is always at least one."""
    ms, share, limit = case["median_ms"], case["roofline"], case["limit"]
    if case["is_collective"]:
        evidence, advice = f"{case['busbw_gb_s']:.3g} GB/s on the bus", "gpubench run collectives, for the whole curve"
        return [Cause("the links between its ranks", evidence, advice)]
    floor_ms = case["header"].launch_floor_ms.get(case["method"], 0)
    if "near_floor" in case["flags"]:
        evidence = f"an empty launch takes {min(floor_ms / ms, 1):.0%} as long"
        return [Cause("launch overhead", evidence, "a larger batch, fusing it with a neighbour, or --step")]
    if disturbed := [flag for flag in ("shared", "throttled") if flag in case["flags"] and share < _AT_THE_ROOF / 2]:
        return [Cause(f"a {disturbed[0]} device", f"{share:.0%} of the roofline", "running it again undisturbed")]
    if share >= _AT_THE_ROOF and limit == "memory":
        advice = "a narrower dtype, or fusing it with a neighbour"
        return [Cause("memory bandwidth", f"{share:.0%} of the copy rate", advice)]
    if share >= _AT_THE_ROOF:
        advice = "a narrower dtype; tuning has little left to give"
        return [Cause("arithmetic", f"{share:.0%} of the measured peak", advice)]
    causes = _of_the_grid(case)
    if case["tile_fill"] < _WASTEFUL:
        evidence = f"{1 - case['tile_fill']:.0%} of its tiles' area is padding"
        advice = "a tile that divides the shape, or sizes that are multiples of 16"
        causes.insert(0, Cause("tile padding", evidence, advice))
    if causes:
        return causes
    ceiling = "copy rate" if limit == "memory" else "measured peak"
    evidence = "it has no roofline" if math.isnan(share) else f"{share:.0%} of the {ceiling}"
    advice = "more --trials or --budget" + (", then Nsight Compute" if case["device_kind"] == "cuda" else "")
    return [Cause("nothing that stands out", evidence, advice)]
