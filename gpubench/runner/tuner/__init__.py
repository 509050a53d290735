"""The tuner's three stages: screen many tiles briefly, race the best few, and confirm the winner at full size."""

from gpubench.runner.tuner.confirm import finish
from gpubench.runner.tuner.lab import Budget, Lab
from gpubench.runner.tuner.screen import screen
from gpubench.runner.tuner.state import Tuning, tunings_for

__all__ = ["Budget", "Lab", "Tuning", "finish", "screen", "tunings_for"]
