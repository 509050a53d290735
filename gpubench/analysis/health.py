"""Judges the result of the health suite against what its model should reach. It sees only the stored result."""

import statistics
from collections.abc import Iterator

import pandas as pd

from gpubench.analysis.card import Grade, Link, Probed, Vital, card_of, link_of, memory_records, throttling, why_slow
from gpubench.devices.datasheets import HEALTHY_LINK, HEALTHY_MEMORY, HEALTHY_PRODUCTS, datasheet
from gpubench.ops import OPS
from gpubench.results import FAILED, Run
from gpubench.results.table import header_of
from gpubench.units import figure_text, rate_text, size_text

_FAULT = 0.75  # of a healthy figure, under which NVIDIA's DCGM fails a card
# Of the least that any model reaches, for a product with no range: a small card's power limit can explain much.
_UNRANGED_FAULT = 0.5
_LOW = 0.95  # of the least healthy figure
_SLOW_PEER = 0.75  # of the fastest
_SLOW_BUS = 0.25  # of the slowest copy to another GPU, which has the links to itself
_FADED = 0.85  # the last fifth of a sustained run, over its first
SHARED = "another process was using the device, so this says nothing of the card"


def is_health(table: pd.DataFrame) -> bool:
    """Whether it has only probes, and not only collectives, which are layers too."""
    kinds = [OPS.get(op) for op in set(table["op"])]
    return all(kind and kind.is_probe for kind in kinds) and any(kind and kind.stands_alone for kind in kinds)


def is_healthy(vitals: list[Vital]) -> bool:
    return all(vital.verdict != "fault" for vital in vitals)


def _judged(case: Probed, value: float, least: float, cause: str, fault: float = _FAULT) -> tuple[Grade, str]:
    if value >= _LOW * least:
        return "ok", ""
    if "shared" in case.flags:
        return "measured", SHARED
    return "fault" if value < fault * least else "low", cause


def _span(peak: float, shares: tuple[float, float], unit: str) -> str:
    return f"{figure_text(peak * shares[0])} to {figure_text(peak * shares[1])} {unit}"


def _memory(run: Run, case: Probed, gb_s: float, is_whole: bool) -> Vital:
    sheet, name, found = datasheet(run.device) if is_whole else None, "memory bandwidth", f"{figure_text(gb_s)} GB/s"
    peak = sheet.memory_gb_s if sheet else card_of(case).memory_gb_s if is_whole else None
    if not peak:
        return Vital(name, found, "measured", value=gb_s)
    shares = HEALTHY_MEMORY.get(run.device.name) if sheet else None
    least = peak * (shares or min(HEALTHY_MEMORY.values()))[0]
    expected = _span(peak, shares, "GB/s") if shares else f"{figure_text(least)} GB/s or more"
    verdict, cause = _judged(case, gb_s, least, why_slow(case))
    return Vital(name, found, verdict, expected, cause, gb_s, gb_s / peak)


def _host(case: Probed, gb_s: float, link: Link, is_whole: bool) -> Vital:
    found = f"{figure_text(gb_s)} GB/s"
    name = "copy from the host" if case.shape.get("direction") == "to_device" else "copy to the host"
    if not (is_whole and link.lanes and link.generation in HEALTHY_LINK):
        return Vital(name, found, "measured", value=gb_s)
    least, usual = (rate * link.lanes / 16 for rate in HEALTHY_LINK[link.generation])
    host = "the link allows more, so look to the host: its memory, NUMA node, IOMMU or a shared switch"
    verdict, cause = _judged(case, gb_s, least, link.vital.cause if link.vital.verdict == "fault" else host)
    return Vital(name, found, verdict, f"{figure_text(least)} to {figure_text(usual)} GB/s", cause, gb_s)


def _peers(case: Probed) -> Iterator[Vital]:
    """The copy rate to each other GPU. Pairs may be joined in different ways, so a slow one is never a fault."""
    rates = case.examination.figures if case.examination else {}
    for peer, gb_s in rates.items():
        is_slow = gb_s < _SLOW_PEER * max(rates.values())
        cause = "slower than another pair; nvidia-smi topo -m shows whether it should be" if is_slow else ""
        yield Vital(f"copy to {peer}", f"{figure_text(gb_s)} GB/s", "low" if is_slow else "measured", "", cause, gb_s)


def _all_reduce(case: Probed, gb_s: float, probes: list[Probed]) -> Vital:
    """Its bus bandwidth, beside the slowest copy to another GPU. That is a rough guide, so it is never a fault."""
    name, found = f"{case.op.replace('_', '-')} on {case.ranks} GPUs", f"{figure_text(gb_s)} GB/s bus"
    examinations = (one.examination for one in probes if one.op == "peer_copy" and one.examination)
    if not (copies := [rate for one in examinations for rate in one.figures.values()]):
        return Vital(name, found, "measured", value=gb_s)
    least = _SLOW_BUS * min(copies)
    cause = "far slower than copies between the GPUs; NCCL_DEBUG=INFO with GPUBENCH_DEBUG=1 shows its route"
    verdict, cause = _judged(case, gb_s, least, cause, fault=0)
    verdict = "measured" if verdict == "ok" else verdict
    return Vital(name, found, verdict, f"over {figure_text(least)} GB/s", cause, gb_s)


def _product(run: Run, case: Probed, name: str, ms: float, is_whole: bool) -> Vital:
    sheet, rate = datasheet(run.device) if is_whole else None, case.flops / ms / 1e6
    if not (sheet and (peak := sheet.gflop_s(case.dtype))):
        return Vital(name, rate_text(rate), "measured", value=rate)
    shares = HEALTHY_PRODUCTS.get(run.device.name) if case.dtype in ("float16", "bfloat16") else None
    expected = _span(peak / 1e3, shares, "TFLOP/s") if shares else f"up to {rate_text(peak)}"
    least = peak * (shares or min(HEALTHY_PRODUCTS.values()))[0]
    verdict, cause = _judged(case, rate, least, why_slow(case), _FAULT if shares else _UNRANGED_FAULT)
    verdict = "measured" if verdict == "ok" and not shares else verdict
    return Vital(name, rate_text(rate), verdict, expected, cause, rate, rate / peak)


def _sustained(run: Run, case: Probed, is_whole: bool) -> Iterator[Vital]:
    timeline = case.examination.timeline if case.examination else []
    times = [sample.ms for sample in timeline] or [case.median_ms or 0]
    first, last = (statistics.median(part[: max(len(times) // 5, 1)]) for part in (times, times[::-1]))
    length = f" after {timeline[-1].seconds:.0f} s" if timeline else ""
    yield _product(run, case, f"{case.dtype}{length}", last, is_whole)
    if first / last < _FADED and "shared" not in case.flags:
        yield Vital("steadiness", f"{1 - first / last:.0%} slower by the end", "low", cause=why_slow(case))
    yield Vital("product results", "all exact", "ok")


def _measurements(run: Run, case: Probed, probes: list[Probed], link: Link, is_whole: bool) -> Iterator[Vital]:
    name = f"{case.layer} {case.dtype}" if case.is_product else case.layer
    if case.status in FAILED:
        yield Vital(name, case.status, "fault", cause=case.reason or "")
    elif case.status != "ok":
        yield Vital(name, "", "not run", cause=case.reason or "")
    elif case.op == "memory_test":
        tested = case.examination.figures.get("tested_bytes", 0) if case.examination else 0
        yield Vital("memory patterns", f"{size_text(tested)} with no error", "ok")
    elif not (ms := case.median_ms):
        yield Vital(name, "checked, not timed", "measured")
    elif case.op == "memory_copy":
        yield _memory(run, case, case.bytes / ms / 1e6, is_whole)
    elif case.op == "host_copy":
        yield _host(case, case.bytes / ms / 1e6, link, is_whole)
    elif case.op == "peer_copy":
        yield from _peers(case)
    elif case.is_collective:
        yield _all_reduce(case, case.bus_bytes / ms / 1e6, probes)
    elif case.op == "empty_launch":
        yield Vital("launch latency", f"{figure_text(1e3 * ms)} \u00b5s", "measured", value=1e3 * ms)
    elif case.op == "sustained_product":
        yield from _sustained(run, case, is_whole)
    else:
        yield _product(run, case, f"{case.dtype} peak", ms, is_whole)


def is_whole_card(table: pd.DataFrame) -> bool:
    return not any("MIG" in str(case.device) or card_of(case).is_partitioned for case in table.itertuples())


def vitals_of(table: pd.DataFrame) -> list[Vital]:
    """Of one run."""
    run, cases, is_whole = header_of(table), list(table.fillna({"median_ms": 0}).itertuples()), is_whole_card(table)
    link = link_of(run, cases)
    vitals = [vital for case in cases for vital in _measurements(run, case, cases, link, is_whole)]
    if run.device.kind == "cuda":
        vitals += [link.vital, *memory_records(cases), throttling(cases)]
    if not run.complete:
        vitals.append(Vital("the run", "incomplete", "fault", cause="it stopped before its last check"))
    return vitals
