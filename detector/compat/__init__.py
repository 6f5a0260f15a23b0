"""Running experiment files that were written for YOLOX. `docs/migration.md` says what each kind gets."""

from detector.compat.loading import load_experiment

__all__ = ["load_experiment"]
