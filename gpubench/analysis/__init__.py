"""Comparisons, the regression gate and change points: functions of the table of results, or of plain numbers."""

from gpubench.analysis.changes import change_points
from gpubench.analysis.comparison import compare
from gpubench.analysis.judgement import Judgement, judge

__all__ = ["Judgement", "change_points", "compare", "judge"]
