"""What else changed along with a time."""

from collections.abc import Mapping
from typing import Any

from gpubench.results.table import Row
from gpubench.units import tile_text


def short_commit(software: Mapping[str, Any]) -> str:
    return str(software.get("commit") or "")[:8]


def commit_range(before: Row, after: Row) -> str:
    """The commits between two runs as git's FIRST..SECOND, or nothing if they are equal or unknown."""
    first, second = short_commit(before.run.software), short_commit(after.run.software)
    return f"{first}..{second}" if first and second and first != second else ""


def coinciding(before: Row, after: Row) -> list[str]:
    """Changes of timing, tile, hardware, driver and libraries. The commit changes too often to be one."""
    old, new = ({"timing": row.key.method, "tile": tile_text(row.tile)} | row.run.setup for row in (before, after))
    names = [name for name in old | new if name not in ("commit", "dirty") and old.get(name) != new.get(name)]
    return [f"{name} {old.get(name) or 'none'} -> {new.get(name) or 'none'}" for name in names]
