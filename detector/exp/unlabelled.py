"""Which unlabelled photos a run trains on."""

from collections.abc import Collection
from pathlib import Path

from detector.checkpoint import Checkpoint
from detector.datasets import Dataset, Index
from detector.datasets.images.digests import image_digests
from detector.datasets.leaks import without_known_photos
from detector.datasets.photos import find_photos
from detector.errors import DataError, SettingError, some_of
from detector.exp.experiment import Exp
from detector.exp.start import START_OVER


def choose_photos(exp: Exp, datasets: Collection[Dataset], resumed: Checkpoint | None) -> Index | None:
    """Return the photos in `unlabelled` that are new to these datasets. A resumed run keeps those that it had."""
    if resumed is not None:
        _check_same_method(exp, resumed)
    if not exp.unlabelled:
        if exp.teacher and type(exp).get_objective is Exp.get_objective:  # One's own may use it to distil.
            raise SettingError("teacher labels photos that have no labels. Name them with unlabelled=FOLDER.")
        return None
    if resumed is not None:
        return _find_again(exp, resumed)
    photos = without_known_photos(find_photos(map(Path, exp.unlabelled)), datasets)
    if not len(photos):
        raise DataError(
            f"No photo in {some_of(exp.unlabelled)} can serve: each is unreadable, is labelled already, or is too "
            "like a validation or test image. Give photos of other scenes, or leave unlabelled out."
        )
    return photos


def _check_same_method(exp: Exp, resumed: Checkpoint) -> None:
    for name in ("unlabelled", "teacher") if exp.unlabelled else ("unlabelled",):
        if (had := bool(resumed.settings.get(name))) != bool(getattr(exp, name)):
            raise SettingError(
                f"{resumed.path} was begun {'with' if had else 'without'} {name}, which cannot change. {START_OVER}"
            )


def _find_again(exp: Exp, resumed: Checkpoint) -> Index:
    """Photos are known by their content, so they may have been moved, renamed or joined by others."""
    assert resumed.training is not None
    wanted = resumed.training["self_training"]["photos"].split()
    remedy = f"Restore them, or name their new place with unlabelled=FOLDER. {START_OVER}"
    try:
        photos = find_photos(map(Path, exp.unlabelled))
    except DataError as error:
        raise DataError(f"{resumed.path} needs its unlabelled photos. {error} {remedy}") from None
    position = {digest: i for i, digest in enumerate(image_digests(photos))}
    if missing := sum(digest not in position for digest in wanted):
        raise DataError(
            f"{resumed.path} needs its {len(wanted):,} unlabelled photos, of which {missing:,} are no longer in "
            f"{some_of(exp.unlabelled)}, or have changed. {remedy}"
        )
    return photos.select([position[digest] for digest in wanted])
