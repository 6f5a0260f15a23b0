"""Which of a folder's images are scored. `eval`, `compare`, `score` and `export` all ask here."""

from collections.abc import Callable
from contextlib import suppress

from detector.choices import SPLITS
from detector.datasets import Dataset
from detector.errors import DataError, SettingError, UsageError


def images_to_score(
    read: Callable[[str], Dataset], split: str | None, keeps_hold_out: Callable[[Dataset], bool]
) -> Dataset:
    """Return the `split` of a folder that is asked for, or by default its validation split.

    A folder without one gives the images that training holds out, if `keeps_hold_out` says so of them, and else all.
    """
    if split not in (None, *SPLITS):
        raise SettingError(f"split must be one of {', '.join(SPLITS)}, not {split!r}.")
    if split is not None:
        return read(split)
    try:
        dataset = read("val")
    except DataError:  # There may be only a test split, or too few images to hold any out.
        with suppress(UsageError):
            return read("all")
        raise
    return dataset if not dataset.held_out or keeps_hold_out(dataset) else read("all")
