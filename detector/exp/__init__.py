"""Experiments: settings, the recipes that derive the unset ones, presets and files."""

from typing import TYPE_CHECKING

from detector.lazy import lazy_names

if TYPE_CHECKING:
    from detector.exp.experiment import Exp, Scheduler
    from detector.exp.loading import get_exp
    from detector.exp.presets import Darknet53, L, M, Nano, S, Tiny, X
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["Darknet53", "Exp", "L", "M", "Nano", "S", "Scheduler", "Tiny", "X", "get_exp"]
