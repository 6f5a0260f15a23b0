"""The HTML report of an evaluation, with its plots and tables."""

from detector.reporting.report.plots import History
from detector.reporting.report.writing import Evaluated, write_report

__all__ = ["Evaluated", "History", "write_report"]
