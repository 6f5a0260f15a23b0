"""Downloads of public datasets and of YOLOX's released weights, each fetched once from its publisher.

The transfer is our own because the archives reach 18 GB and must resume after a dropped connection or in a
later run. pooch and torchvision start again from the first byte, and huggingface_hub serves only its own hub.
"""

import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from loguru import logger

from detector import __version__
from detector.errors import DataError, RunError, SettingError, did_you_mean, some_of
from detector.files import PARTIAL_SUFFIX, cache_folder, full_disk_error, replace_file
from detector.progress import progress

_TIMEOUT_SECONDS = 30.0
_CHUNK_BYTES = 2**20
_Entry = TypeVar("_Entry")


class Remote(NamedTuple):
    """One file at its publisher."""

    url: str
    md5: str | None = None
    save_as: str | None = None
    """A name for a file whose own says nothing."""

    @property
    def name(self) -> str:
        """The file's name on disk and on a mirror."""
        return self.save_as or self.url.rpartition("/")[2]


class PublicDataset(NamedTuple):
    """Archives that unpack into one folder."""

    summary: str
    folder: str
    archives: list[Remote]
    contents: list[str]
    """The files and folders that are unpacked. The dataset is complete when all of them are there."""
    root: str = ""
    """The folder within the archives that holds the contents, with its final slash."""


# COCO's host has no certificate for its name, so the checksums are what guards these files.
_COCO = "http://images.cocodataset.org"
_COCO_ARCHIVES = [
    Remote(f"{_COCO}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"),
    Remote(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
    Remote(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
]
_COCO_TRAIN = ["annotations/instances_train2017.json", "train2017"]
_COCO_VAL = ["annotations/instances_val2017.json", "val2017"]
_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_VOC_ARCHIVES = [
    Remote(f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
    Remote(f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    Remote(f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
]
_VOC_FOLDERS = ["Annotations", "ImageSets", "JPEGImages"]
_BCCD = "https://github.com/Shenggan/BCCD_Dataset/archive/refs/heads/master.zip"
_YOLOX = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"

DATASETS = {
    "coco": PublicDataset("COCO 2017, train and val", "COCO", _COCO_ARCHIVES, _COCO_TRAIN + _COCO_VAL),
    "coco-val": PublicDataset("COCO 2017, val alone", "COCO-val", _COCO_ARCHIVES[:2], _COCO_VAL),
    "voc": PublicDataset(
        "Pascal VOC 2007 and 2012 trainval, and 2007 test",
        "VOCdevkit",
        _VOC_ARCHIVES,
        [f"VOC{year}/{folder}" for year in (2007, 2012) for folder in _VOC_FOLDERS],
        root="VOCdevkit/",
    ),
    "bccd": PublicDataset(
        "BCCD, a few hundred photos of blood cells",
        "BCCD",
        [Remote(_BCCD, save_as="BCCD_Dataset-master.zip")],
        _VOC_FOLDERS,
        root="BCCD_Dataset-master/BCCD/",
    ),
}
WEIGHTS = {
    model: Remote(f"{_YOLOX}/yolox_{model.removesuffix('53')}.pth")
    for model in ("nano", "tiny", "s", "m", "l", "x", "darknet53")
}


def fetch_weights(model: str) -> Path:
    """Return the path of the released COCO checkpoint for one of `WEIGHTS`, downloading it to the cache."""
    return _fetch(look_up(model, WEIGHTS), cache_folder() / "weights")


def fetch_dataset(name: str, parent: Path) -> Path:
    """Return the folder under `parent` of one of `DATASETS`, downloading and unpacking it if need be.

    The folder appears only when it is complete, and is never written to again.
    """
    dataset = look_up(name, DATASETS)
    folder, downloads = parent / dataset.folder, parent / "downloads"
    if _is_unpacked(dataset, folder):
        return folder
    archives: list[Path] = []
    try:
        for remote in dataset.archives:
            archives.append(_fetch(remote, downloads))
    except RunError as error:  # Someone who is offline wants the whole list at once.
        later = {each.url: downloads / each.name for each in dataset.archives[len(archives) + 1 :]}
        lines = [f"Also put {url} at {path.absolute()}" for url, path in later.items() if not path.exists()]
        raise RunError("\n".join([str(error), *lines])) from None
    with FileLock(downloads / f".{dataset.folder}.lock"):
        if not _is_unpacked(dataset, folder):
            _unpack(dataset, archives, folder.resolve())  # An empty folder may be a link to a larger disk.
    logger.info(f"The archives in {downloads} are no longer needed, and can be deleted.")
    return folder


def look_up(name: str, entries: Mapping[str, _Entry]) -> _Entry:
    """Return `entries[name]`, or raise a `SettingError` that says what can be downloaded."""
    if name not in entries:
        hint = did_you_mean(name, entries) or f" The choices are {', '.join(entries)}."
        raise SettingError(f"There is nothing to download for {name!r}.{hint}")
    return entries[name]


def _fetch(remote: Remote, folder: Path) -> Path:
    """Return the file in `folder`, downloading it unless it is there. Of several processes, one does so."""
    path = folder / remote.name
    if not path.exists():
        mirror = os.environ.get("DETECTOR_MIRROR")
        if mirror and not mirror.startswith(("http://", "https://")):
            raise SettingError(f"DETECTOR_MIRROR must start with http:// or https://, but it is {mirror!r}.")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{remote.name}.lock"):
            if not path.exists():
                _download(f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url, path, remote.md5)
                return path
    if remote.md5 and _md5(path) != remote.md5:
        raise DataError(f"{path}: its MD5 checksum is not {remote.md5}. Delete it to download it again.")
    return path


def _download(url: str, path: Path, md5: str | None) -> None:
    """Download to `path`, trying again for as long as each try gets further than all before it."""
    logger.info(f"Downloading {url} to {path}")
    partial, furthest = path.with_name(path.name + PARTIAL_SUFFIX), 0
    while True:
        try:
            _receive(url, partial, has_checksum=bool(md5))
            if md5 and _md5(partial) != md5:
                partial.unlink()
                raise HTTPException(f"what arrived does not have the MD5 checksum {md5}")
            break
        except (OSError, HTTPException) as error:
            if full := full_disk_error(
                error, f"downloading into {path.parent}", "run the command again to resume"
            ):
                raise full from None
            if _size(partial) <= furthest:
                raise RunError(
                    f"Could not download {url}: {error}.\nRun the command again to resume, "
                    f"or get the file another way and put it at {path.absolute()}"
                ) from None
            furthest = _size(partial)
    replace_file(partial, path)


def _receive(url: str, partial: Path, has_checksum: bool) -> None:
    """Append the rest of the file to `partial`, with one request if the server honours its range."""
    # The server's tag for the file that `partial` is a part of, so that two versions are never spliced.
    tag_file = partial.with_name(f".{partial.stem}.version")
    tag = tag_file.read_text("latin-1") if tag_file.exists() else ""
    headers, start = {"User-Agent": f"detector/{__version__}"}, _size(partial)
    if start and (tag or has_checksum):
        headers["Range"] = f"bytes={start}-"
        if not has_checksum:  # With a checksum, even another server's bytes can be trusted to fit.
            headers["If-Range"] = tag
    try:
        response = urlopen(Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not start:
            raise
        if error.headers["Content-Range"] != f"bytes */{start}":  # We hold more than the whole file.
            partial.unlink()
            _receive(url, partial, has_checksum)
        return
    with response:
        if response.headers.get_content_type() == "text/html":
            raise HTTPException("a web page came instead, perhaps a proxy's or a login")
        if response.status != HTTPStatus.PARTIAL_CONTENT:  # A server is free to send all of it again.
            start = 0
            partial.unlink(missing_ok=True)
            tag_file.write_text(
                response.headers["ETag"] or response.headers["Last-Modified"] or "", "latin-1"
            )
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            partial.unlink(missing_ok=True)
            raise HTTPException("the server sent the wrong part of the file")
        total = None if response.length is None else start + response.length
        with partial.open("ab") as file, progress(partial.stem, total, start) as advance:
            while chunk := response.read1(_CHUNK_BYTES):
                advance(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
    if total not in (None, _size(partial)):
        raise HTTPException(f"the connection ended after {_size(partial):,} of {total:,} bytes")
    tag_file.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _md5(path: Path) -> str:
    logger.info(f"Checking {path}")
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _is_unpacked(dataset: PublicDataset, folder: Path) -> bool:
    if not folder.exists() or not any(folder.iterdir()):
        return False
    if missing := _missing(dataset, folder):
        raise DataError(
            f"{folder}: it holds other files, and lacks {missing}. Move it, or download elsewhere."
        )
    return True


def _missing(dataset: PublicDataset, folder: Path) -> str:
    return some_of(path for path in dataset.contents if not (folder / path).exists())


def _unpack(dataset: PublicDataset, archives: list[Path], folder: Path) -> None:
    """Unpack beside `folder`, and give the result that name once it is whole."""
    # Photos do not compress, so the archives' size is about that of their contents.
    needed, free = sum(map(_size, archives)) / 2**30, shutil.disk_usage(folder.parent).free / 2**30
    if needed > free:
        raise RunError(f"{folder}: unpacking needs {needed:.1f} GiB, but {free:.1f} GiB are free. Make room.")
    staging = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(staging, ignore_errors=True)  # Left by a run that was killed.
    try:
        for archive in archives:
            _extract(archive, tuple(dataset.root + path for path in dataset.contents), staging)
        if missing := _missing(dataset, staging / dataset.root):
            raise DataError(f"{some_of(archives)}: no {missing} inside. Delete them to download them again.")
        if folder.exists():
            folder.rmdir()
        (staging / dataset.root).rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _extract(archive: Path, prefixes: tuple[str, ...], folder: Path) -> None:
    """Extract the members whose names start with one of `prefixes`. The library keeps them inside `folder`."""
    try:
        with progress(f"Unpacking {archive.name}", None) as advance:
            if archive.suffix == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    names = [name for name in zipped.namelist() if name.startswith(prefixes)]
                    for name in names:
                        zipped.extract(name, folder)
                        advance(1, total=len(names))
            else:
                with tarfile.open(archive, "r:") as tar:
                    members = [member for member in tar if member.name.startswith(prefixes)]
                    for member in members:
                        tar.extract(member, folder, filter="data")
                        advance(1, total=len(members))
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise DataError(
            f"{archive} is damaged or unsafe ({error}). Delete it to download it again."
        ) from None
