"""What sliced inference gains on small objects in large images.

    python tools/benchmarks/slicing.py yolox_nano.pth COCO

Validation photos are shrunk to Nano's input and laid out 5 × 5, so the tiles' borders run through objects.
Then it times the merging of tiles at two numbers of boxes.
"""

import argparse
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import batched_nms

from detector import Detections, load
from detector.boxes import area
from detector.datasets import Index, Record, load_dataset
from detector.datasets.images.decode import read_image
from detector.evaluation import score
from detector.exp import Nano
from detector.images import Image
from detector.standalone import PADDING, Found, InferenceOptions, letterbox, merge, windows

TILE, ACROSS = 416, 5


def sheet(photos: Index) -> tuple[Image, Record]:
    side = ACROSS * TILE
    pixels = np.full((side, side, 3), PADDING, np.uint8)
    corners = TILE * np.column_stack(np.divmod(np.arange(len(photos)), ACROSS)[::-1])
    for number, (x, y) in enumerate(corners):
        pixels[y : y + TILE, x : x + TILE] = letterbox(
            read_image(photos.path(number)), (TILE, TILE), (TILE, TILE)
        )
    owners = photos.owners()
    ratios = TILE / photos.sizes.max(axis=1)[owners]
    boxes = photos.boxes * ratios[:, None] + np.tile(corners[owners], 2)
    return pixels, Record("sheet", (side, side), boxes, photos.labels, crowd=photos.crowd)


def plain_nms(found: list[Detections], corners: list[tuple[int, int]]) -> Detections:
    boxes = np.concatenate(
        [each.boxes + np.float32(corner * 2) for each, corner in zip(found, corners, strict=True)]
    )
    scores = np.concatenate([each.scores for each in found])
    labels = np.concatenate([each.labels for each in found])
    kept = batched_nms(*map(torch.from_numpy, (boxes, scores, labels)), 0.5)
    return Detections(boxes, scores, labels)[kept.numpy()]


def time_merge(side: int) -> tuple[int, float]:
    """Return the boxes in the tiles of a square image strewn with small objects, and the CPU seconds to merge them."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, side, (side**2 // 5_700, 2))
    objects = np.hstack([corners, corners + rng.uniform(8, 40, corners.shape)]).astype(np.float32)
    seen, found = windows((side, side), 640, InferenceOptions.overlap), []
    for number, window in enumerate(seen):
        boxes = objects.clip(window[:2] * 2, window[2:] * 2) - window[:2] * 2
        boxes = boxes[area(boxes) > 0] if number else boxes[:100]
        found.append(Found(boxes, rng.random(len(boxes)), np.zeros(len(boxes), int)))
    seconds = min(timeit.repeat(lambda: merge(found, seen), timer=time.process_time, repeat=3, number=1))
    return sum(len(each.scores) for each in found), seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", type=Path, help="YOLOX-Nano's")
    parser.add_argument("coco", type=Path, help="COCO, or a part of it")
    parser.add_argument("--sheets", type=int, default=8, help="of 25 photos each (default: %(default)s)")
    args = parser.parse_args()
    model = load(args.weights, Nano(), confidence=0.01)
    photos = load_dataset(args.coco, splits=["val"]).splits["val"]

    records, results = [], []
    for first in range(0, len(photos), ACROSS**2)[: args.sheets]:
        pixels, record = sheet(photos.select(range(len(photos))[first : first + ACROSS**2]))
        seen = windows(record.size, TILE, InferenceOptions.overlap)
        found = model((pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in seen), channels="bgr")
        records.append(record)
        tiled = model(pixels, channels="bgr", tile=TILE)
        results.append((found[0], plain_nms(found, [window[:2] for window in seen]), tiled))

    truth = Index.from_records(photos.classes, records)
    methods = "The whole image", "Tiles, joined by plain NMS at 0.5", f"`--tile {TILE}`"
    print("| Method | AP |\n|---|---|")
    for method, detections in zip(methods, zip(*results, strict=True), strict=True):
        print(f"| {method} | {score(truth, detections).ap:.3f} |")

    print("\n| Boxes | CPU seconds to merge |\n|---|---|")
    for boxes, seconds in map(time_merge, (4_000, 8_000)):
        print(f"| {boxes:,} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
