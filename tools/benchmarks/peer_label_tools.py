"""The tools' side of `label_tools.py`: print, as JSON, the boxes or the error that each folder gives.

A folder's parent is named after its format. CVAT imports and exports with a fork of Datumaro.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import datumaro
from label_studio_sdk.label_interface import LabelInterface
from labelme import LabelFile
from loguru import logger


def with_datumaro(format: str, folder: Path) -> Iterator[list]:
    dataset = datumaro.Dataset.import_from(str(folder), format)
    classes = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        if not item.media.has_data:
            raise FileNotFoundError(item.id)
        for box in item.annotations:
            yield [Path(item.id).name, classes[box.label].name, *map(float, box.points)]


def with_labelme(folder: Path) -> Iterator[list]:
    for file in folder.rglob("*.json"):
        for shape in LabelFile(str(file)).shapes:  # It opens the image too.
            yield [file.stem, shape["label"], *shape["points"][0], *shape["points"][1]]


def with_label_studio(folder: Path) -> Iterator[list]:
    interface = LabelInterface((folder / "label_config.xml").read_text(encoding="utf-8"))
    interface.validate()
    for task in (task for file in folder.glob("*.json") for task in json.loads(file.read_bytes())):
        image = (folder / unquote(task["data"]["image"].partition("?d=")[2])).resolve(strict=True)
        checks = {"annotations": interface.validate_annotation, "predictions": interface.validate_prediction}
        for key, is_valid in checks.items():
            for answer in task.get(key, []):
                if not is_valid(answer):
                    raise ValueError(f"Label Studio rejects {answer}")
                for region in answer["result"]:
                    value = region["value"]
                    across, down = region["original_width"] / 100, region["original_height"] / 100
                    x, y = value["x"] * across, value["y"] * down
                    ends = x + value["width"] * across, y + value["height"] * down
                    yield [image.stem, *value["rectanglelabels"], x, y, *ends]


PARSERS = {
    "coco": partial(with_datumaro, "coco_instances"),
    "cvat": partial(with_datumaro, "cvat"),
    "voc": partial(with_datumaro, "voc"),
    "yolo": partial(with_datumaro, "yolo"),
    "labelme": with_labelme,
    "labelstudio": with_label_studio,
}


def parse(folder: Path) -> list[list] | str:
    try:
        return list(PARSERS[folder.parent.name](folder))
    except Exception as error:
        return f"{error!r} from {error.__cause__!r}"


if __name__ == "__main__":
    logger.disable("labelme")
    json.dump([parse(Path(folder)) for folder in sys.argv[1:]], sys.stdout)
