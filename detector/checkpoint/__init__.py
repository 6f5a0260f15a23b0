"""Checkpoint files, ours and YOLOX's, and getting their weights into a model."""

from detector.checkpoint.format import Checkpoint, load_checkpoint, save_checkpoint
from detector.checkpoint.weights import load_weights

__all__ = ["Checkpoint", "load_checkpoint", "load_weights", "save_checkpoint"]
