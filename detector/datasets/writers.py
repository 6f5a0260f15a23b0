"""Writing a data set as COCO, YOLO or VOC, in a layout that `load_dataset` reads back."""

import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import numpy as np
import yaml
from numpy.typing import NDArray

from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import suffix_of
from detector.datasets.images.decode import IMAGE_SUFFIXES, read_header
from detector.datasets.index import Index, to_xywh
from detector.datasets.load import Dataset
from detector.errors import DataError
from detector.files import PARTIAL_SUFFIX, write_json

_FileNames = Mapping[str, list[str]]
"""Each split's images, as they are called in the output."""

_DECIMALS = 6
_MAX_STEM_BYTES = 200
_NOT_TEXT = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff"
# What some file system or list of names cannot hold, or would take for something else.
_UNSAFE = re.compile(rf'[<>:"/\\|?*{_NOT_TEXT}]|^[.#\s]|[.\s]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def write_dataset(dataset: Dataset, out: Path, to: str, *, copy_images: bool) -> list[str]:
    """Write into a new or empty folder, all or nothing. Returns notes on what the format cannot hold."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} is not an empty folder, and nothing is ever overwritten. Choose a new one.")
    write, image_folder = FORMATS[to]
    dataset, losses = _within_reach(dataset, to)
    names = _file_names(dataset, across_splits="{split}" not in image_folder)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", out) as temporary:
        staging = Path(temporary)
        write(dataset, names, staging)
        for split, index in dataset.splits.items() if copy_images else ():
            folder = staging / image_folder.format(split=split)
            folder.mkdir(parents=True, exist_ok=True)
            for file, name in zip(index.files, names[split], strict=True):
                shutil.copyfile(file, folder / name)
        for entry in list(staging.iterdir()):
            entry.rename(out / entry.name)
    return losses


def _within_reach(dataset: Dataset, to: str) -> tuple[Dataset, list[str]]:
    """Only COCO can mark a crowd, which written as one object would teach the wrong thing."""
    losses = []
    if to != "coco" and (crowds := sum(index.crowd.sum() for index in dataset.splits.values())):
        losses.append(f"{to.upper()} cannot mark crowds. Crowd boxes left out: {crowds:,}.")
        splits = {split: index.keep_boxes(~index.crowd) for split, index in dataset.splits.items()}
        dataset = replace(dataset, splits=splits)
    if to == "yolo" and (difficult := sum(index.difficult.sum() for index in dataset.splits.values())):
        losses.append(f"YOLO cannot mark difficult boxes. Written as ordinary ones: {difficult:,}.")
    return dataset, losses


def _file_names(dataset: Dataset, across_splits: bool) -> _FileNames:
    """Plain names with distinct stems, whatever folders or characters the source's had."""
    names: dict[str, list[str]] = {}
    taken: set[str] = set()
    for split, index in dataset.splits.items():
        names[split], taken, serial = [], taken if across_splits else set(), count(2)
        for file in index.files:
            name = wanted = _safe_stem(file)
            while fold(name) in taken:
                name = f"{wanted}_{next(serial)}"
            taken.add(fold(name))
            names[split].append(
                name + ("." + file.rpartition(".")[2] if suffix_of(file) in IMAGE_SUFFIXES else ".jpg")
            )
    return names


def _safe_stem(file: str) -> str:
    name = stem(file).encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    name = _UNSAFE.sub("_", name if stem(name) == name else name.replace(".", "_"))
    return f"_{name}" if not name or _WINDOWS_DEVICE.match(name) else name


def _write_coco(dataset: Dataset, names: _FileNames, out: Path) -> None:
    for split, index in dataset.splits.items():
        # Other formats have no ids of their own, and most tools want whole numbers from 1.
        own_ids = dataset.layout == "COCO"
        image_ids = [index.image_id(i) if own_ids else i + 1 for i in range(len(index))]
        category_ids = index.category_ids if own_ids else range(1, len(index.classes) + 1)
        boxes = to_xywh(index.boxes)
        columns = (index.owners(), index.labels, boxes.round(_DECIMALS), index.areas.round(_DECIMALS))
        rows = zip(*(column.tolist() for column in (*columns, index.crowd, index.difficult)), strict=True)
        document = {
            "info": {},
            "licenses": [],
            "categories": [
                {"id": i, "name": name} for i, name in zip(category_ids, index.classes, strict=True)
            ],
            "images": [
                {"id": image_id, "file_name": name, "height": height, "width": width}
                for image_id, name, (height, width) in zip(
                    image_ids, names[split], index.sizes.tolist(), strict=True
                )
            ],
            "annotations": [
                {
                    "id": number,
                    "image_id": image_ids[image],
                    "category_id": category_ids[label],
                    "bbox": box,
                    "area": area,
                    "iscrowd": int(crowd),
                    **({"difficult": 1} if difficult else {}),
                }
                for number, (image, label, box, area, crowd, difficult) in enumerate(rows, 1)
            ],
        }
        write_json(out / "annotations" / f"instances_{split}.json", document, indent=None)


def _write_yolo(dataset: Dataset, names: _FileNames, out: Path) -> None:
    description = {split: f"images/{split}" for split in dataset.splits} | {
        "names": dict(enumerate(dataset.classes))
    }
    _write(out / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
    for split, index in dataset.splits.items():
        for i, name in enumerate(names[split]):
            corners = _upright_shares(index, i)
            boxes = np.hstack([corners.mean(axis=1), np.ptp(corners, axis=1)]).tolist()
            rows = zip(index.labels[index.rows(i)].tolist(), boxes, strict=True)
            lines = (f"{label} {' '.join(_decimal(value, 9) for value in box)}\n" for label, box in rows)
            _write(out / "labels" / split / f"{stem(name)}.txt", "".join(lines))


def _upright_shares(index: Index, i: int) -> NDArray[np.float64]:
    """(boxes, 2 corners, x and y), 0 to 1. YOLO states no size, so its readers always apply EXIF rotation."""
    corners = (index.boxes[index.rows(i)].reshape(-1, 2, 2) / index.sizes[i, ::-1]).clip(0, 1)
    if index.apply_exif[i]:
        return corners
    orientation = read_header(index.path(i)).orientation  # One of 5 to 8, which swap the axes.
    return np.where(
        [orientation in (6, 7), orientation in (7, 8)], 1 - corners[..., ::-1], corners[..., ::-1]
    )


def _write_voc(dataset: Dataset, names: _FileNames, out: Path) -> None:
    for name in dataset.classes:
        if not name or re.search(f"[{_NOT_TEXT}]", name):
            raise DataError(f"VOC cannot hold the class name {name!r}. Rename it, or convert to COCO.")
    _write(out / "classes.txt", "".join(f"{name}\n" for name in dataset.classes))
    for split, index in dataset.splits.items():
        _write(out / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{stem(n)}\n" for n in names[split]))
        for i, name in enumerate(names[split]):
            height, width = index.sizes[i]
            page = _element(None, "annotation", filename=name)
            _element(page, "size", width=width, height=height, depth=3)
            rows = index.rows(i)
            for label, box, difficult in zip(
                index.labels[rows], index.boxes[rows], index.difficult[rows], strict=True
            ):
                thing = _element(page, "object", name=index.classes[label], difficult=int(difficult))
                xmin, ymin, xmax, ymax = (_decimal(value, _DECIMALS) for value in box)
                _element(thing, "bndbox", xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
            ElementTree.indent(page)
            _write(out / "Annotations" / f"{stem(name)}.xml", ElementTree.tostring(page, "unicode") + "\n")


def _element(parent: ElementTree.Element | None, tag: str, **children: object) -> ElementTree.Element:
    element = ElementTree.Element(tag) if parent is None else ElementTree.SubElement(parent, tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


def _decimal(value: float, places: int) -> str:
    return f"{value:.{places}f}".rstrip("0").rstrip(".")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


FORMATS: dict[str, tuple[Callable[[Dataset, _FileNames, Path], None], str]] = {
    "coco": (_write_coco, "images/{split}"),
    "yolo": (_write_yolo, "images/{split}"),
    "voc": (_write_voc, "JPEGImages"),
}
"""Each format's writer, and the folder for its images."""
