"""Scoring detections against a dataset's ground truth. Importing this package does not import torch."""

from detector.evaluation.analysis.diagnosis import explain_zero_ap
from detector.evaluation.results import read_results, write_results
from detector.evaluation.scores import Scores, score, warn_about_cap
from detector.evaluation.voc import VocAP

__all__ = ["Scores", "VocAP", "explain_zero_ap", "read_results", "score", "warn_about_cap", "write_results"]
