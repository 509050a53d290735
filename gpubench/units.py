"""Quantities and names as people read them."""

import re


def size_text(size_bytes: float) -> str:
    for unit, scale in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:,.1f} {unit}"
    return f"{size_bytes:.0f} B"


def figure_text(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    for floor, decimals in ((99.95, 0), (9.995, 1), (0.9995, 2), (0.09995, 3)):
        if value >= floor:
            return f"{value:,.{decimals}f}"
    return f"{value:.4f}" if value else "0"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def rate_text(gflop_s: float) -> str:
    return f"{figure_text(gflop_s / 1e3)} TFLOP/s" if gflop_s >= 1e3 else f"{figure_text(gflop_s)} GFLOP/s"


def tile_text(tile: dict[str, int] | None) -> str:
    return " ".join(f"{name}={value}" for name, value in (tile or {}).items()) or "-"


def range_name(label: str) -> str:
    """A name for an NVTX range with none of the characters that ncu's filters treat specially."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", label)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: list[str], most: int = 3) -> str:
    return (
        ", ".join(names) if len(names) <= most else f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    )
