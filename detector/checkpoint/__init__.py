"""Checkpoint files, ours and YOLOX's, and getting their weights into a model."""

from typing import TYPE_CHECKING

from detector.lazy import lazy_names

if TYPE_CHECKING:
    from detector.checkpoint.format import Checkpoint, load_checkpoint, save_checkpoint
    from detector.checkpoint.weights import load_weights
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["Checkpoint", "load_checkpoint", "load_weights", "save_checkpoint"]
