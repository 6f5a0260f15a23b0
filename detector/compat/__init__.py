"""Running experiment files and scripts that were written for YOLOX. `docs/migration.md` says what each gets."""

from detector.compat.loading import install, load_experiment

__all__ = ["install", "load_experiment"]
