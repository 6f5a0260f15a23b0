"""Scoring detections against a data set. Importing this package does not import torch."""

from detector.evaluation.analysis.diagnosis import explain_zero_ap
from detector.evaluation.results import read_results, write_results
from detector.evaluation.scores import Scores, score, warn_about_cap

__all__ = ["Scores", "explain_zero_ap", "read_results", "score", "warn_about_cap", "write_results"]
