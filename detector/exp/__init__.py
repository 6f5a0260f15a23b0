"""Experiments: settings, the recipes that derive the unset ones, presets and files."""

from detector.exp.experiment import Exp, Scheduler
from detector.exp.loading import get_exp
from detector.exp.presets import Darknet53, L, M, Nano, S, Tiny, X

__all__ = ["Darknet53", "Exp", "L", "M", "Nano", "S", "Scheduler", "Tiny", "X", "get_exp"]
