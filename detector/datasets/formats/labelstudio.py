"""Label Studio's own JSON: a list of tasks, with boxes in percent of the image's size."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from detector.datasets.formats.output import OutputSplit, require_plain_names, write_class_names, write_xml
from detector.datasets.index import Dataset
from detector.files import write_json


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write a list of tasks for each split, the labelling interface that they are for, and `classes.txt`."""
    require_plain_names(dataset.classes, "Label Studio")
    write_class_names(out, dataset.classes)
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    labels = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in dataset.classes:
        ElementTree.SubElement(labels, "Label", value=name)
    write_xml(out / "label_config.xml", view)
    for split in splits:
        tasks = [_written_task(split, i) for i in range(len(split.index))]
        write_json(out / f"{split.name or 'tasks'}.json", tasks, indent=None)


def _written_task(split: OutputSplit, i: int) -> dict[str, object]:
    """Return an image's task, with its boxes as an annotation or, if they have scores, as a prediction."""
    height, width = split.index.sizes[i].tolist()
    results, scores = [], []
    for number, box in enumerate(split.boxes(i)):
        # Label Studio takes nothing outside the image.
        shares = zip(box.corners, (width, height) * 2, strict=True)
        x1, y1, x2, y2 = (min(max(100 * value / side, 0), 100) for value, side in shares)
        value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
        result = {
            "id": f"box{number}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "value": value | {"rectanglelabels": [box.name]},
        }
        if box.score is not None:
            result["score"] = box.score
            scores.append(box.score)
        results.append(result)
    data = {"image": "/data/local-files/?d=" + quote(f"{split.image_folder}/{split.file_names[i]}")}
    if split.scores is None:
        return {"data": data, "annotations": [{"result": results}]}
    score = round(sum(scores) / max(len(scores), 1), 5)
    return {"data": data, "predictions": [{"model_version": "detector", "score": score, "result": results}]}
