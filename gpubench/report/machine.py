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
    rows: list[list[Cell | str]] = [
        [
            d.label,
            d.name,
            d.architecture,
            f"{d.units} {'threads' if d.kind == 'cpu' else 'SMs'}",
            size_text(d.memory_bytes),
            d.driver or "",
        ]
        for d in devices
    ]
    first = devices[0]
    choice = (
        "No NVIDIA GPU is visible, so runs use the CPU."
        if first.kind == "cpu"
        else f"--device auto takes {first.label}."
    )
    return Page(
        "devices", frame, [Table("", ["device", "name", "kind", ">size", ">memory", "driver"], rows), Cell(choice)]
    )


def doctor_page(findings: Sequence[tuple[str, str, str]]) -> Page:
    headers = ["check", "status", "detail"]
    rows: list[list[Cell | str]] = [[check, Cell(status, _TONES[status]), detail] for check, status, detail in findings]
    return Page("doctor", pd.DataFrame(findings, columns=headers), [Table("", headers, rows)])
