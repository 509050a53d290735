"""Judges the result of the health suite against what its model should reach. It sees only the stored result."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpubench.devices.conditions import CardState, Conditions
from gpubench.devices.datasheets import HEALTHY_LINK, HEALTHY_MEMORY, HEALTHY_PRODUCTS, datasheet
from gpubench.ops import OPS
from gpubench.ops.probes import Probe
from gpubench.results import FAILED, CaseResult, Run
from gpubench.units import figure_text, rate_text, size_text

# A fault makes the card unhealthy. A low figure is worth a look, and a measured one has nothing to be held to.
Grade = Literal["ok", "low", "fault", "measured", "not run"]

_FAULT = 0.75  # of a healthy figure, under which NVIDIA's DCGM fails a card
_LOW = 0.95  # of the least healthy figure
_SLOW_PEER = 0.75  # of the fastest
_FADED = 0.85  # the last fifth of a sustained run, over its first
_HARMLESS_THROTTLE = "power cap"  # every card meets its power limit under a large product
_UNREPORTED = "the driver does not report it"
_SHARED = "another process was using the device, so this says nothing of the card"


@dataclass(frozen=True)
class Vital:
    check: str
    found: str
    verdict: Grade
    expected: str = ""
    cause: str = ""
    value: float | None = None  # in GB/s, GFLOP/s or microseconds
    share: float | None = None  # of the datasheet, or of the driver's own figure


def is_health(run: Run) -> bool:
    return bool(run.cases) and all(issubclass(OPS.get(case.op, object), Probe) for case in run.cases)


def is_healthy(vitals: list[Vital]) -> bool:
    return all(vital.verdict != "fault" for vital in vitals)


def _card(case: CaseResult) -> CardState:
    return (case.examination and case.examination.card) or CardState()


def _narrow_link(card: CardState) -> str:
    problems = []
    if card.link_width and card.link_width < (card.max_link_width or 0):
        problems.append(f"x{card.link_width} of x{card.max_link_width}")
    if card.link_generation and card.link_generation < (card.max_link_generation or 0):
        problems.append(f"generation {card.link_generation} of {card.max_link_generation}")
    return f"the link is {' and '.join(problems)}" if problems else ""


def _why_slow(case: CaseResult) -> str:
    """Names what held back a probe that ran on the card: heat, a power limit or a low clock."""
    seen, default_w = case.conditions or Conditions(), _card(case).default_power_limit_w
    if any("thermal" in reason for reason in seen.throttle_reasons):
        return "it is throttled for heat" + (f", at {seen.temperature_c:.0f} C" if seen.temperature_c else "")
    if others := [reason for reason in seen.throttle_reasons if reason != _HARMLESS_THROTTLE]:
        return f"it is throttled by {' and '.join(others)}"
    if seen.power_limit_w and default_w and seen.power_limit_w < default_w:
        return f"its power limit is set to {seen.power_limit_w:.0f} W of {default_w:.0f} W"
    if seen.clock_mhz and seen.max_clock_mhz and seen.clock_mhz < _FAULT * seen.max_clock_mhz:
        why = "at its power limit" if seen.throttle_reasons else "is it locked?"
        return f"its clock was {seen.clock_mhz:.0f} of {seen.max_clock_mhz:.0f} MHz ({why})"
    return "the driver shows no cause"


def _judged(case: CaseResult, value: float, least: float, may_fault: bool, cause: str) -> tuple[Grade, str]:
    if value >= _LOW * least:
        return "ok", ""
    if "shared" in case.flags:
        return "measured", _SHARED
    return "fault" if may_fault and value < _FAULT * least else "low", cause


def _span(peak: float, shares: tuple[float, float], unit: str) -> str:
    return f"{figure_text(peak * shares[0])} to {figure_text(peak * shares[1])} {unit}"


def _memory(run: Run, case: CaseResult, gb_s: float, is_whole: bool) -> Vital:
    sheet, name, found = datasheet(run.device) if is_whole else None, "memory bandwidth", f"{figure_text(gb_s)} GB/s"
    peak = sheet.memory_gb_s if sheet else _card(case).memory_gb_s if is_whole else None
    if not peak:
        return Vital(name, found, "measured", value=gb_s)
    shares = HEALTHY_MEMORY.get((sheet and sheet.family) or "")
    least = peak * (shares or min(HEALTHY_MEMORY.values()))[0]
    expected = _span(peak, shares, "GB/s") if shares else f"{figure_text(least)} GB/s or more"
    verdict, cause = _judged(case, gb_s, least, True, _why_slow(case))
    return Vital(name, found, verdict, expected, cause, gb_s, gb_s / peak)


def _host(case: CaseResult, gb_s: float, is_whole: bool) -> Vital:
    card, found = _card(case), f"{figure_text(gb_s)} GB/s"
    name = "copy from the host" if case.shape.get("direction") == "to_device" else "copy to the host"
    if not (is_whole and card.max_link_width and card.max_link_generation in HEALTHY_LINK):
        return Vital(name, found, "measured", value=gb_s)
    least, usual = (rate * card.max_link_width / 16 for rate in HEALTHY_LINK[card.max_link_generation])
    why = (
        _narrow_link(card) or "the link is whole, so look to the host: its memory, NUMA node, IOMMU or a shared switch"
    )
    verdict, cause = _judged(case, gb_s, least, True, why)
    return Vital(name, found, verdict, f"{figure_text(least)} to {figure_text(usual)} GB/s", cause, gb_s)


def _peers(case: CaseResult) -> Iterator[Vital]:
    """The copy rate to each other GPU. Pairs may be joined in different ways, so a slow one is never a fault."""
    rates = case.examination.figures if case.examination else {}
    for peer, gb_s in rates.items():
        is_slow = gb_s < _SLOW_PEER * max(rates.values())
        cause = "slower than another pair; nvidia-smi topo -m shows whether it should be" * is_slow
        yield Vital(f"copy to {peer}", f"{figure_text(gb_s)} GB/s", "low" if is_slow else "measured", "", cause, gb_s)


def _product(run: Run, case: CaseResult, name: str, ms: float, is_whole: bool) -> Vital:
    sheet, rate = datasheet(run.device) if is_whole else None, case.flops / ms / 1e6
    if not (sheet and (peak := sheet.gflop_s(case.dtype))):
        return Vital(name, rate_text(rate), "measured", value=rate)
    shares = HEALTHY_PRODUCTS.get(sheet.family or "") if case.dtype in ("float16", "bfloat16") else None
    expected = _span(peak / 1e3, shares, "TFLOP/s") if shares else f"up to {rate_text(peak)}"
    # With no published range, a small card's power limit may explain any share.
    least = peak * (shares or min(HEALTHY_PRODUCTS.values()))[0]
    verdict, cause = _judged(case, rate, least, shares is not None, _why_slow(case))
    return Vital(
        name, rate_text(rate), verdict if shares or verdict != "ok" else "measured", expected, cause, rate, rate / peak
    )


def _sustained(run: Run, case: CaseResult, is_whole: bool) -> Iterator[Vital]:
    timeline = case.examination.timeline if case.examination else []
    times = [sample.ms for sample in timeline] or [case.median_ms or 0]
    first, last = (statistics.median(part[: max(len(times) // 5, 1)]) for part in (times, times[::-1]))
    length = f" after {timeline[-1].seconds:.0f} s" if timeline else ""
    yield _product(run, case, f"{case.dtype}{length}", last, is_whole)
    if first / last < _FADED and "shared" not in case.flags:
        yield Vital("steadiness", f"{1 - first / last:.0%} slower by the end", "low", cause=_why_slow(case))
    yield Vital("product results", "all exact", "ok")


def _measurements(run: Run, case: CaseResult, is_whole: bool) -> Iterator[Vital]:
    name = f"{case.layer} {case.dtype}" if case.is_product else case.layer
    if case.status != "ok":
        yield Vital(
            name,
            case.status if case.status in FAILED else "",
            "fault" if case.status in FAILED else "not run",
            cause=case.reason or "",
        )
    elif case.op == "memory_test":
        tested = case.examination.figures.get("tested_bytes", 0) if case.examination else 0
        yield Vital("memory patterns", f"{size_text(tested)} with no error", "ok")
    elif not (ms := case.median_ms):
        yield Vital(name, "checked, not timed", "measured")
    elif case.op == "memory_copy":
        yield _memory(run, case, case.bytes / ms / 1e6, is_whole)
    elif case.op == "host_copy":
        yield _host(case, case.bytes / ms / 1e6, is_whole)
    elif case.op == "peer_copy":
        yield from _peers(case)
    elif case.op == "empty_launch":
        yield Vital("launch latency", f"{figure_text(1e3 * ms)} \u00b5s", "measured", value=1e3 * ms)
    elif case.op == "sustained_product":
        yield from _sustained(run, case, is_whole)
    else:
        yield _product(run, case, f"{case.dtype} peak", ms, is_whole)


def _link(cases: list[CaseResult]) -> Vital:
    """Judges the PCIe link by its best state during the host copies, since an idle link narrows and slows."""
    cards = [_card(case) for case in cases if case.op == "host_copy" and _card(case).link_width]
    if not cards:
        return Vital("PCIe link", "", "not run", cause=_UNREPORTED)
    card = max(cards, key=lambda one: (one.link_width, one.link_generation or 0))
    found, most = (
        f"x{width}" + (f" gen {generation}" if generation else "")
        for width, generation in (
            (card.link_width, card.link_generation),
            (card.max_link_width, card.max_link_generation),
        )
    )
    if problem := _narrow_link(card):
        return Vital("PCIe link", found, "fault", most, f"{problem}; reseat the card, and check its slot and riser")
    return Vital("PCIe link", found, "ok", most) if card.max_link_width else Vital("PCIe link", found, "measured")


def _errors(cases: list[CaseResult]) -> Iterator[Vital]:
    def most(name: str) -> int | None:
        return max((value for case in cases if (value := getattr(_card(case), name)) is not None), default=None)

    if (uncorrected := most("uncorrected_errors")) is None:
        yield Vital("ECC errors", "", "not run", cause=_UNREPORTED)
    else:
        cause = "memory has returned wrong data since the driver loaded; reset the card, and replace it if this recurs"
        found = f"{uncorrected:,} uncorrected, {most('corrected_errors') or 0:,} corrected"
        yield Vital(
            "ECC errors", found, "fault" if uncorrected else "ok", "none uncorrected", cause * bool(uncorrected)
        )
    if (rows := most("remapped_rows")) is None:
        yield Vital("remapped rows", "", "not run", cause=_UNREPORTED)
    else:
        cause = "a row waits to be remapped, which takes a reset of the card" if most("remapping_pending") else ""
        cause = "a row could not be remapped, so the card needs replacing" if most("remapping_failed") else cause
        yield Vital("remapped rows", f"{rows:,}", "fault" if cause else "ok", "none pending or failed", cause)


def _throttling(cases: list[CaseResult]) -> Vital:
    seen = [(case, case.conditions) for case in cases if case.conditions and case.conditions.clock_mhz]
    if not seen:
        return Vital("throttling", "", "not run", cause=_UNREPORTED)
    reasons = dict.fromkeys(reason for _, conditions in seen for reason in conditions.throttle_reasons)
    harmed = [case for case, conditions in seen if {*conditions.throttle_reasons} - {_HARMLESS_THROTTLE}]
    cause = f"{_why_slow(harmed[-1])}; check its cooling and its power supply" if harmed else ""
    return Vital("throttling", ", ".join(reasons) or "none", "fault" if harmed else "ok", "power cap at most", cause)


def is_whole_card(run: Run) -> bool:
    return "MIG" not in run.device.name and not any(_card(case).is_partitioned for case in run.cases)


def vitals_of(run: Run) -> list[Vital]:
    vitals = [vital for case in run.cases for vital in _measurements(run, case, is_whole_card(run))]
    if run.device.kind == "cuda":
        vitals += [_link(run.cases), *_errors(run.cases), _throttling(run.cases)]
    return vitals + [Vital("the run", "incomplete", "fault", cause="it stopped before its last check")] * (
        not run.complete
    )
