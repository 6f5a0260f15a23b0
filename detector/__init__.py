"""A YOLOX object-detection trainer."""

__version__ = "0.1.0"

__all__ = ["__version__"]
