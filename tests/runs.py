"""Made-up results for the commands that only read them."""

from datetime import UTC, datetime, timedelta

from gpubench.results import Run, write_run
from gpubench.results.store import record

DAY_ONE = datetime(2025, 1, 1, tzinfo=UTC)


def case(index, ms, **changes):
    return {
        "layer": f"layer{index}", "op": "dense", "pass": "forward", "dtype": "float32", "batch": 8, "backend": "cupy",
        "status": "ok", "shape": {"batch": 8, "units": index + 1}, "timing": {"method": "graph", "flush": True},
        "tile": {"x": 8, "y": 8, "z": 64}, "flops": 10**9, "bytes": 10**6, "median_ms": ms,
        "samples_ms": [ms * (1 + step / 1000) for step in range(-5, 6)] if ms else [],
    } | changes  # fmt: skip


def made_up(day, cases, device="Card A", hardware=(), **changes):
    """`cases` are times, or whole cases."""
    fields = {
        "id": f"run{day}", "started": DAY_ONE + timedelta(days=day), "complete": True, "suite": {"name": "net"},
        "machine": {"name": f"runner-{day}"}, "device": {"kind": "cuda", "name": device} | dict(hardware),
        "software": {"driver": "580", "commit": f"c{day:07}"}, "ceilings": {"copy": 1000, "float32": 10000},
        "cases": [one if isinstance(one, dict) else case(index, one) for index, one in enumerate(cases)],
    }  # fmt: skip
    return record(Run, fields | changes)


def save(path, *arguments, **changes):
    write_run(made_up(*arguments, **changes), path)
    return path
