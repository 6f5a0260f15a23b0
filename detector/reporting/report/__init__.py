"""The HTML report of an evaluation, with its plots and tables."""

from detector.reporting.report.plots import History  # noqa: F401
from detector.reporting.report.writing import Evaluated, write_report  # noqa: F401
