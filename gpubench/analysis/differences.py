"""What else changed along with a time."""

from typing import Any

from gpubench.results import Run
from gpubench.results.table import Row
from gpubench.units import tile_text


def short_commit(run: Run) -> str:
    return str(run.software.get("commit") or "")[:8]


def commit_range(before: Row, after: Row) -> str:
    """The commits between two runs as git's FIRST..SECOND, or nothing if they are equal or unknown."""
    first, second = short_commit(before["header"]), short_commit(after["header"])
    return f"{first}..{second}" if first and second and first != second else ""


def _setup(row: Row) -> dict[str, Any]:
    device, tile = row["header"].device, {"launches" if row["is_step"] else "tile": tile_text(row["tile"])}
    hardware = {"SMs" if device.kind == "cuda" else "threads": device.units, "architecture": device.architecture}
    return {"timing": row["method"]} | tile | hardware | row["header"].software


def coinciding(before: Row, after: Row) -> list[str]:
    """Changes of timing, tile, hardware, driver and libraries. The commit changes too often to be one."""
    old, new = _setup(before), _setup(after)
    names = [name for name in old | new if name not in ("commit", "dirty") and old.get(name) != new.get(name)]
    return [f"{name} {old.get(name) or 'none'} -> {new.get(name) or 'none'}" for name in names]
