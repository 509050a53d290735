"""The pages about the machine itself."""

from collections.abc import Sequence

import pandas as pd
from msgspec.structs import asdict

from gpubench.devices import DeviceInfo
from gpubench.report.page import Cell, Page, Table, Tone
from gpubench.units import size_text

_TONES: dict[str, Tone] = {"ok": "good", "note": "warn", "failed": "bad"}


def devices_page(devices: Sequence[DeviceInfo]) -> Page:
    frame = pd.DataFrame([{"device": device.label} | asdict(device) for device in devices])
    table, first = Table("", ["device", "name", "kind", ">size", ">memory", "driver"], []), devices[0]
    for one in devices:
        sizes = f"{one.units} {'threads' if one.kind == 'cpu' else 'SMs'}", size_text(one.memory_bytes)
        table.rows.append([one.label, one.name, one.architecture, *sizes, one.driver or ""])
    no_gpu = "No NVIDIA GPU is visible, so runs use the CPU."
    choice = Cell(no_gpu if first.kind == "cpu" else f"--device auto takes {first.label}.")
    return Page("devices", frame, [table, choice])


def doctor_page(findings: Sequence[tuple[str, str, str]]) -> Page:
    headers = ["check", "status", "detail"]
    rows: list[list[Cell | str]] = [[check, Cell(status, _TONES[status]), detail] for check, status, detail in findings]
    return Page("doctor", pd.DataFrame(findings, columns=headers), [Table("", headers, rows)])
