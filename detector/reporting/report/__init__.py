"""The HTML report of an evaluation, with its plots and tables."""

from detector.reporting.report.plots import History as History
from detector.reporting.report.writing import Evaluated as Evaluated
from detector.reporting.report.writing import write_report as write_report
