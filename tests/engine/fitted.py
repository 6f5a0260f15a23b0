"""A model with a high AP at no cost in training: the labels are fitted to it."""

import json

import detector
from tests.engine.runs import Run
from tests.inference.samples import CLASSES, SETTINGS, write_checkpoint, write_picture


def fitted_run(root):
    """A run's folder, and 24 validation images whose ground truth is its model's best detections."""
    run = Run(root / "data", root)
    settings = SETTINGS | {"data_dir": str(run.data), "lr": 0.01}
    model = detector.load(write_checkpoint(run.folder / "best_ckpt.pth", settings=settings, confidence=0.2))
    rows = [{"step": step, "epoch": step, "ap": step / 10, "val_loss": 9 - step} for step in (1, 2, 3)]
    (run.folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    images, annotations = [], []
    for number in range(24):
        found = model(write_picture(run.data / f"val/{number}.png", number, model.size))
        images.append({"id": number, "file_name": f"{number}.png"})
        found = found[found.scores >= found.scores[4]]
        for (x1, y1, x2, y2), label in zip(found.boxes.tolist(), found.labels.tolist(), strict=True):
            box = {"image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            annotations.append({"id": len(annotations), **box})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (run.data / "annotations").mkdir()
    (run.data / "annotations/instances_val.json").write_text(json.dumps(document))
    return run
