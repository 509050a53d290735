"""How a run tells its caller what is happening."""

import warnings

from gpubench.devices import DeviceInfo
from gpubench.results import CaseResult, Run


class Progress:
    """Silent apart from warnings. The command line overrides it."""

    def started(self, device: DeviceInfo, cases: int) -> None:
        pass

    def working(self, what: str, seconds_left: float | None) -> None:
        pass

    def note(self, message: str) -> None:
        """Says what a long stage with no finished cases is doing."""

    def finished(self, case: CaseResult) -> None:
        pass

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def closed(self, run: Run) -> None:
        """Called when the last case is done, or the run is interrupted."""
