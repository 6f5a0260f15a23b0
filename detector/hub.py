"""Public datasets and YOLOX's released weights, fetched once from their publishers."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from loguru import logger

from detector.datasets.catalogue import DATASETS, WEIGHTS, PublicDataset
from detector.datasets.transfer import fetch
from detector.datasets.unpack import unpack
from detector.errors import DataError, RunError, SettingError, did_you_mean, some_of
from detector.files import PARTIAL_SUFFIX, cache_folder

_Entry = TypeVar("_Entry")


def fetch_weights(model: str) -> Path:
    """The released COCO checkpoint of "nano", "tiny", "s", "m", "l", "x" or "darknet53", from the cache."""
    return fetch(look_up(model, WEIGHTS), cache_folder() / "weights")


def fetch_dataset(name: str, parent: Path) -> Path:
    """The dataset's folder under `parent`. It appears only when complete, and is never written to again."""
    dataset = look_up(name, DATASETS)
    folder, downloads = parent / dataset.folder, parent / "downloads"
    if _is_there(dataset, folder):
        return folder
    archives = _fetch_archives(dataset, downloads)
    with FileLock(downloads / f".{dataset.folder}.lock"):
        if not _is_there(dataset, folder):
            _unpack_all(dataset, archives, folder)
    logger.info(f"The archives in {downloads} are no longer needed, and can be deleted.")
    return folder


def look_up(name: str, entries: Mapping[str, _Entry]) -> _Entry:
    if name not in entries:
        hint = did_you_mean(name, entries) or f" The choices are {', '.join(entries)}."
        raise SettingError(f"There is nothing to download for {name!r}.{hint}")
    return entries[name]


def _is_there(dataset: PublicDataset, folder: Path) -> bool:
    if not folder.exists() or not any(folder.iterdir()):
        return False
    if missing := _missing(dataset, folder):
        raise DataError(
            f"{folder}: it holds other files, and lacks {missing}. Move it, or choose another --dir."
        )
    return True


def _missing(dataset: PublicDataset, folder: Path) -> str:
    return some_of(path for path in dataset.contents if not (folder / path).exists())


def _fetch_archives(dataset: PublicDataset, downloads: Path) -> list[Path]:
    archives = []
    for position, remote in enumerate(dataset.archives):
        try:
            archives.append(fetch(remote, downloads))
        except RunError as error:  # Someone who is offline wants the whole list at once.
            later = [
                each for each in dataset.archives[position + 1 :] if not (downloads / each.name).exists()
            ]
            lines = [f"Also put {each.url} at {(downloads / each.name).absolute()}" for each in later]
            raise RunError("\n".join([str(error), *lines])) from None
    return archives


def _unpack_all(dataset: PublicDataset, archives: list[Path], folder: Path) -> None:
    folder = folder.resolve()  # An empty folder may be a link to a larger disk.
    staging = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(staging, ignore_errors=True)  # Left by a run that was killed.
    staging.mkdir()
    try:
        for archive in archives:
            logger.info(f"Unpacking {archive}")
            unpack(archive, staging, dataset.root, dataset.contents)
        if missing := _missing(dataset, staging):
            raise DataError(f"{some_of(archives)}: no {missing} inside. Delete them to download them again.")
        if folder.exists():
            folder.rmdir()
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
