"""The HTML report of an evaluation, with its plots and tables."""

from detector.evaluation.report.plots import History  # noqa: F401
from detector.evaluation.report.writing import Evaluated, write_report  # noqa: F401
