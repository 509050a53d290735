"""Judges what the driver says of a card: its PCIe link, its memory's errors and repairs, and its throttling."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from gpubench.devices.conditions import CardState, Conditions
from gpubench.devices.datasheets import LANE_GB_S, WIRED_WITH_8_LANES, datasheet
from gpubench.results import Run

Probed = Any  # a probe's row of the table, as a named tuple
# A fault makes the card unhealthy. A low figure is worth a look, and a measured one has nothing to be held to.
Grade = Literal["ok", "low", "fault", "measured", "not run"]

_SLOW_CLOCK = 0.75  # of its maximum
_HOT_C = 83  # where the coolest-running models begin to throttle
_RECURRING = 3  # probes
_MOST_RETIRED_PAGES = 60  # from which NVIDIA replaces a card
_HARMLESS_THROTTLE = "power cap"  # every card meets its power limit under a large product
_UNREPORTED = "the driver does not report it"


@dataclass(frozen=True)
class Vital:
    check: str
    found: str
    verdict: Grade
    expected: str = ""
    cause: str = ""
    value: float | None = None  # in GB/s, GFLOP/s or microseconds
    share: float | None = None  # of the datasheet, or of the driver's own figure


@dataclass(frozen=True)
class Link:
    vital: Vital
    # What copies to the host are held to, where they cross a PCIe link.
    lanes: int | None = None
    generation: int | None = None


def card_of(case: Probed) -> CardState:
    return (case.examination and case.examination.card) or CardState()


def _link_text(lanes: int, generation: int) -> str:
    return f"x{lanes} gen {generation}" if generation else f"x{lanes}"


def link_of(run: Run, cases: list[Probed]) -> Link:
    """Judges the PCIe link by its best state during the host copies, since an idle link narrows and slows."""
    copies = [case for case in cases if case.op == "host_copy" and card_of(case).link_width]
    if not copies:
        return Link(Vital("PCIe link", "", "not run", cause=_UNREPORTED))
    card = max(map(card_of, copies), key=lambda one: (one.link_width, one.link_generation or 0))
    lanes, generation, sheet = card.link_width or 0, card.link_generation or 0, datasheet(run.device)
    found = _link_text(lanes, generation)
    fastest = max(case.bytes / case.median_ms / 1e6 if case.median_ms else 0 for case in copies)
    # A GPU that shares the host's memory, or is joined to it by NVLink, still reports a token link.
    if not sheet and generation in LANE_GB_S and fastest > 2 * lanes * LANE_GB_S[generation]:
        return Link(Vital("PCIe link", "", "not run", cause=f"copies outrun the {found} link, so they do not use it"))
    if not card.max_link_width:
        return Link(Vital("PCIe link", found, "measured"))
    due_lanes = min(card.max_link_width, card.slot_link_width or card.max_link_width)
    if run.device.name in WIRED_WITH_8_LANES:
        due_lanes = min(due_lanes, max(lanes, 8))
    due_generation = card.max_link_generation or 0
    due = _link_text(due_lanes, due_generation)
    shortfalls = [f"x{lanes} of x{due_lanes}"] if lanes < due_lanes else []
    if 0 < generation < due_generation:
        shortfalls.append(f"generation {generation} of {due_generation}")
    if not shortfalls:
        return Link(Vital("PCIe link", found, "ok", due), due_lanes, due_generation)
    problem = f"the link is {' and '.join(shortfalls)}"
    is_wiring_known = card.slot_link_width or (sheet and sheet.is_sxm)
    if not is_wiring_known and lanes >= min(due_lanes, 8) and not 0 < generation < due_generation - 1:
        cause = f"{problem}, which is right only if its slot has no more"
        return Link(Vital("PCIe link", found, "low", due, cause), lanes, generation or due_generation)
    cause = f"{problem}; reseat the card, and check its slot and riser"
    return Link(Vital("PCIe link", found, "fault", due, cause), due_lanes, due_generation)


def memory_records(cases: list[Probed]) -> Iterator[Vital]:
    def most(name: str) -> int | None:
        return max((value for case in cases if (value := getattr(card_of(case), name)) is not None), default=None)

    def record(check: str, found: str, expected: str, faults: dict[str, object]) -> Vital:
        cause = next((cause for cause, is_so in faults.items() if is_so), "")
        return Vital(check, found, "fault" if cause else "ok", expected, cause)

    if (uncorrected := most("uncorrected_errors")) is None:
        yield Vital("ECC errors", "", "not run", cause=_UNREPORTED)
    else:
        cause = "memory has returned wrong data since the driver loaded; reset the card, and replace it if this recurs"
        found = f"{uncorrected:,} uncorrected, {most('corrected_errors') or 0:,} corrected"
        yield record("ECC errors", found, "none uncorrected", {cause: uncorrected})
    if (ever := most("lifetime_uncorrected_errors")) is not None:
        cause = "memory returned wrong data before the driver last loaded; replace the card if the count grows"
        found = f"{ever:,} uncorrected, {most('lifetime_corrected_errors') or 0:,} corrected"
        if ever > (uncorrected or 0):
            yield Vital("lifetime ECC errors", found, "low", cause=cause)
        else:
            yield Vital("lifetime ECC errors", found, "measured")
    # Cards up to Turing retire pages, and later ones remap rows.
    rows, pages = most("remapped_rows"), most("retired_pages")
    if pages is not None:
        faults: dict[str, object] = {
            "so many pages are retired that the card needs replacing": pages >= _MOST_RETIRED_PAGES,
            "a page waits to be retired, which takes a reset of the card": most("retirement_pending"),
        }
        yield record("retired pages", f"{pages:,}", f"under {_MOST_RETIRED_PAGES}, none pending", faults)
    if rows is not None:
        faults = {
            "a row could not be remapped, so the card needs replacing": most("remapping_failed"),
            "a row waits to be remapped, which takes a reset of the card": most("remapping_pending"),
        }
        yield record("remapped rows", f"{rows:,}", "none pending or failed", faults)
    elif pages is None:
        yield Vital("remapped rows", "", "not run", cause=_UNREPORTED)
    faults = {
        "its memory or caches have more errors than can be repaired, so the card needs replacing": most("unrepairable"),
        "a memory channel or multiprocessor waits for its spare, which takes a reset": most("repair_pending"),
    }
    if any(is_so is not None for is_so in faults.values()):
        yield record("repairs", "needed" if any(faults.values()) else "none needed", "none needed", faults)


def _harms(seen: Conditions) -> list[str]:
    return [reason for reason in seen.throttle_reasons if reason != _HARMLESS_THROTTLE]


def _has_slow_clock(seen: Conditions) -> bool:
    return bool(seen.clock_mhz and seen.clock_mhz < _SLOW_CLOCK * (seen.max_clock_mhz or 0))


def _has_lasted(seen: Conditions) -> bool:
    return (seen.polls or 0) > 1 or _has_slow_clock(seen) or (seen.temperature_c or 0) >= _HOT_C


def why_slow(case: Probed) -> str:
    """Names what held back a probe that ran on the card: heat, a power limit or a low clock."""
    seen, default_w = case.conditions or Conditions(), card_of(case).default_power_limit_w
    if any("thermal" in reason for reason in seen.throttle_reasons):
        return "it is throttled for heat" + (f", at {seen.temperature_c:.0f} C" if seen.temperature_c else "")
    if _harms(seen):
        return f"it is throttled by {' and '.join(_harms(seen))}"
    if seen.power_limit_w and default_w and seen.power_limit_w < default_w:
        return f"its power limit is set to {seen.power_limit_w:.0f} W of {default_w:.0f} W"
    if _has_slow_clock(seen):
        why = "at its power limit" if seen.throttle_reasons else "is it locked?"
        return f"its clock was {seen.clock_mhz:.0f} of {seen.max_clock_mhz:.0f} MHz ({why})"
    return "the driver shows no cause"


def throttling(cases: list[Probed]) -> Vital:
    """A change of clock also sets a throttle bit for a moment, so one that is not known to have lasted needs proof."""
    seen = [(case, case.conditions) for case in cases if case.conditions and case.conditions.clock_mhz]
    if not seen:
        return Vital("throttling", "", "not run", cause=_UNREPORTED)
    suspects = [(case, one) for case, one in seen if _harms(one)]
    harmed = [case for case, one in suspects if len(suspects) >= _RECURRING or _has_lasted(one)]
    reasons = dict.fromkeys(
        reason if harmed or reason == _HARMLESS_THROTTLE else f"{reason} for a moment"
        for _, one in seen
        for reason in one.throttle_reasons
    )
    cause = f"{why_slow(harmed[-1])}; check its cooling and its power supply" if harmed else ""
    return Vital("throttling", ", ".join(reasons) or "none", "fault" if harmed else "ok", "power cap at most", cause)
