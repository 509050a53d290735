"""A table of results as each case's series of medians."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import pandas as pd

from gpubench.results.table import Key, Row, Station, read_table, rows_in

__all__ = ["History", "Key", "Series", "Station", "history_of", "load_history"]


class Series(list[Row]):
    """One case's passing rows, oldest first, one a run."""

    @property
    def layer(self) -> str:
        """Its latest name."""
        return self[-1].layer

    @property
    def times_ms(self) -> list[float]:
        return [row.median_ms for row in self]


History = dict[Station, dict[Key, Series]]


def history_of(table: pd.DataFrame, before: datetime | None = None) -> History:
    history: History = defaultdict(lambda: defaultdict(Series))
    for row in rows_in(table[table["median_ms"].notna()]):
        if before is None or row.run.started < before:
            series = history[row.run.station][row.key]
            if not series or series[-1].run is not row.run:  # of equal layers, the first gives the name
                series.append(row)
    return {station: dict(cases) for station, cases in history.items()}


def load_history(folder: Path, skipped: Callable[[str], object], before: datetime | None = None) -> History:
    """Every sound result under a folder. Other files are reported to `skipped`."""
    return history_of(read_table(folder, skipped), before)
