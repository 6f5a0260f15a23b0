"""The memory and the time that evaluation takes for masks, on generated objects of COCO's sizes and numbers.

    python tools/benchmarks/mask_scoring.py [IMAGES]

Needs Linux.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from hotcoco import mask as rle

from detector.datasets import Index, Record
from detector.evaluation import score, write_results
from detector.evaluation.analysis.analyze import Analysis
from detector.structures import Detections
from detector.tasks import Mask, task_named

SIZE, CLASSES, OBJECTS, DETECTIONS, CORNERS = (480, 640), 80, 7, 150, 24


def scene(number: int) -> tuple[Record, Detections]:
    """Return ragged outlines from 15 to 400 pixels across, and detections that are looser and looser copies."""
    random, angles = np.random.default_rng(number), np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
    radii = np.exp(random.uniform(2, 5.3, (OBJECTS, 1, 1))) * random.uniform(0.7, 1, (OBJECTS, CORNERS, 1))
    rings = random.uniform(0, SIZE[::-1], (OBJECTS, 1, 2)) + radii * np.c_[np.cos(angles), np.sin(angles)]
    labels, rows = random.integers(CLASSES, size=OBJECTS), np.arange(DETECTIONS) % OBJECTS
    moved = rings[rows] + random.normal(size=(DETECTIONS, 1, 2)) * (
        1 + np.arange(DETECTIONS)[:, None, None] / 3
    )
    masks = np.fromiter(
        map(Mask.from_rle, rle.frPyObjects(moved.reshape(DETECTIONS, -1).tolist(), *SIZE)), object
    )
    true, found = (np.hstack([each.min(axis=1), each.max(axis=1)]) for each in (rings, moved))
    scores = np.sort(random.random(DETECTIONS))[::-1]
    record = Record(f"{number}.jpg", SIZE, true, labels, outlines=rings[:, None].tolist())
    return record, Detections(found, scores, labels[rows], masks=masks)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(images: int) -> None:
    before = peak_megabytes()
    records, detections = zip(*map(scene, range(images)), strict=True)
    index = Index.from_records([*map(str, range(CLASSES))], records).for_task(task_named("masks"))
    started = time.process_time()
    scores = score(index, detections)
    seconds = time.process_time() - started
    analysis = Analysis(index, detections, scores.max_detections)
    with tempfile.TemporaryDirectory() as scratch:
        write_results(Path(scratch, "results.json"), index, detections)
    print(
        f"{harness.machine()}\n{images:,} images, AP {scores.ap:.3f}, {sum(analysis.ap_lost.values()):.3f} of AP50 lost"
    )
    print(
        f"{peak_megabytes() - before:,.0f} MB beyond the {before:,.0f} at the start; {seconds:.1f} s to score"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
