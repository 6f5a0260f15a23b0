"""Objects with shapes and their detections, as an index and as COCO's own files hold them."""

from contextlib import redirect_stdout
from io import StringIO

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.datasets.index import Index, Record
from detector.standalone import rotated_corners, rotated_hulls
from detector.structures import Detections
from detector.tasks import Mask, Skeleton, task_named

SIZE = (240, 260)
SKELETON = Skeleton.of(4).with_settings((), (0.05, 0.1, 0.07, 0.2))
TASKS = ("rotated", "keypoints", "masks")


def labelled(task, *images, classes="ab"):
    """From each image's (rotated boxes, labels, other fields). A box's corners are its outline and its keypoints."""
    records = []
    for number, (rotated, labels, fields) in enumerate(images):
        rotated = np.array(rotated, float).reshape(-1, 5)
        corners = rotated_corners(rotated)
        shapes = {
            "outlines": corners[:, None],
            "keypoints": np.dstack([corners, np.full((len(corners), 4), 2)]),
        }
        records.append(
            Record(f"{number}.jpg", SIZE, rotated_hulls(rotated), labels, number, **shapes | fields)
        )
    return Index.from_records(classes, records, skeleton=SKELETON).for_task(task_named(task, SKELETON))


def detected(task, rotated, scores=0.9, labels=0):
    """Detections with the shapes that `labelled` gives these rotated boxes."""
    rotated = np.array(rotated, float).reshape(-1, 5)
    corners = rotated_corners(rotated)
    shapes = {
        "rotated": lambda: rotated,
        "keypoints": lambda: np.dstack([corners, np.ones((len(corners), 4))]),
        "masks": lambda: np.fromiter((Mask.from_rings([ring], SIZE) for ring in corners), object),
    }
    scores, labels = np.full(len(rotated), scores), np.full(len(rotated), labels)
    return Detections(rotated_hulls(rotated), scores, labels, **{task: shapes[task]()})


def random_scene(task, seed):
    """Objects of all sizes, with crowds, unlabelled points, tied scores, wrong classes and more than the cap."""
    random, images, detections = np.random.default_rng(seed), [], []
    for count in (0, 2, *random.integers(1, 8, 8)):
        sides = np.sort(random.uniform(0.5, 1, (count, 2)))[:, ::-1] * random.choice(
            [25, 70, 150], (count, 1)
        )
        rotated = np.hstack(
            [random.uniform(80, 160, (count, 2)), sides, random.uniform(-1.5, 1.5, (count, 1))]
        )
        labels = random.integers(0, 2, count)
        seen = random.integers(0, 3, (count, 4)) * (random.random((count, 1)) < 0.8)
        points = np.dstack([rotated_corners(rotated), seen])
        images.append((rotated, labels, {"crowd": random.random(count) < 0.15, "keypoints": points}))
        rows = random.integers(0, max(count, 1), count * random.choice([0, 2, 3, 9]))
        noise = random.normal(0, random.choice([0.01, 0.04, 0.1], (len(rows), 1)), (len(rows), 5))
        moved = rotated[rows] + noise * np.column_stack([sides[rows], sides[rows], np.ones(len(rows))])
        guessed = np.where(random.random(len(rows)) < 0.8, labels[rows], 0)
        detections.append(detected(task, moved, random.integers(1, 10, len(rows)) / 10, guessed))
    return labelled(task, *images), detections


def as_coco(index):
    """The index as the content of an annotation file."""
    annotations = []
    for row, image in enumerate(index.owners().tolist()):
        x1, y1, x2, y2 = index.boxes[row].tolist()
        each = {"id": row + 1, "image_id": image, "category_id": int(index.labels[row])}
        each |= {
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": index.areas[row],
            "iscrowd": int(index.crowd[row]),
        }
        if index.keypoints is not None:
            points = index.keypoints[row]
            each |= {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
        else:
            each["segmentation"] = [ring.ravel().tolist() for ring in index.outlines.rings(row)]
        annotations.append(each)
    images = [
        {"id": i, "file_name": f"{i}.jpg", "height": SIZE[0], "width": SIZE[1]} for i in range(len(index))
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(index.classes)]
    return {"info": {}, "images": images, "categories": categories, "annotations": annotations}


def by_pycocotools(ground_truth, results, kind, sigmas=None):
    """Its own `stats`, by its own overlaps."""
    with redirect_stdout(StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}} | ground_truth
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), kind)
        if sigmas:
            evaluation.params.kpt_oks_sigmas = np.array(sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()
