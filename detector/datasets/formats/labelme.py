"""LabelMe's JSON, which X-AnyLabeling also writes: a file for each image."""

import json
from collections.abc import Sequence
from pathlib import Path

from detector.datasets.discovery.finder import stem
from detector.datasets.formats.output import (
    OutputBox,
    OutputSplit,
    require_plain_names,
    write_class_names,
    write_file,
)
from detector.datasets.index import Dataset


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write a JSON file beside each image, and `classes.txt` for LabelMe's `--labels`."""
    require_plain_names(dataset.classes, "LabelMe")
    write_class_names(out, dataset.classes)
    for split in splits:
        for i, name in enumerate(split.file_names):
            height, width = split.index.sizes[i].tolist()
            document = {
                "version": "5.5.0",
                "flags": {},
                "shapes": [_written_shape(box) for box in split.boxes(i)],
                "imagePath": name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
            write_file(out / split.image_folder / f"{stem(name)}.json", json.dumps(document, indent=2) + "\n")


def _written_shape(box: OutputBox) -> dict[str, object]:
    shape: dict[str, object] = {
        "label": box.name,
        "points": [box.corners[:2], box.corners[2:]],
        "group_id": None,
        "description": "",
        "shape_type": "rectangle",
        "flags": {"difficult": True} if box.difficult else {},
    }
    if box.score is not None:
        shape["score"] = box.score  # X-AnyLabeling shows it, and LabelMe keeps it.
    return shape
