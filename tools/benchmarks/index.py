"""Loading annotations the size of COCO train: time against pycocotools, memory, and how both scale.

    python tools/benchmarks/index.py [--scale 0.1] [--with-images] [--formats]

Each load runs in a fresh process. Times are CPU seconds. Linux only, for forked workers and their memory.
Ratios compare user time: the kernel's is mostly first touches of memory, whose cost varies with the host.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import pickle
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import psutil
from pycocotools.coco import COCO

from detector.datasets import load_dataset

IMAGES, BOXES, CLASSES = 118_000, 860_000, 80
WIDTH, HEIGHT = 640, 480
POLYGON_POINTS = 24
FORMAT_IMAGES, BOXES_PER_IMAGE = 100_000, 7
MB = 1e6


class Cost(NamedTuple):
    user: float
    system: float
    peak: float
    """The growth of the process, in MB."""


def generate(folder: Path, images: int, boxes: int, polygons: bool) -> Path:
    rng = np.random.default_rng(0)

    def outline() -> str:
        return json.dumps(rng.uniform(0, HEIGHT, 2 * POLYGON_POINTS).round(2).tolist(), separators=(",", ":"))

    # Drawn from pools, so that writing ten million records takes seconds.
    segmentations = [f'"segmentation":[{outline()}],' if polygons else "" for _ in range(1009)]
    shapes = [
        f'"bbox":[{x},{y},{w},{h}],"area":{w * h:.2f},"iscrowd":0'
        for x, y, w, h in rng.uniform(1, HEIGHT / 2, (10_007, 4)).round(2).tolist()
    ]
    listed = [
        {"id": i, "file_name": f"{i:012d}.jpg", "width": WIDTH, "height": HEIGHT} for i in range(images)
    ]
    categories = [{"id": i, "name": f"class {i}"} for i in range(CLASSES)]
    path = folder / "annotations" / "instances_train.json"
    path.parent.mkdir(parents=True)
    with path.open("w") as file:
        file.write(f'{{"images":{json.dumps(listed)},"categories":{json.dumps(categories)},"annotations":[')
        file.writelines(
            f"{',' if i else ''}{{{segmentations[i % 1009]}{shapes[i % 10_007]},"
            f'"image_id":{owner},"category_id":{i % CLASSES},"id":{i}}}'
            for i, owner in enumerate(rng.integers(images, size=boxes).tolist())
        )
        file.write("]}")
    return path


def add_images(folder: Path, images: int) -> None:
    """Links to a few real JPEG files: every header is parsed, but the disk stays small."""
    (folder / "train").mkdir()
    for i in range(images):
        path = folder / "train" / f"{i:012d}.jpg"
        if i % 50_000 == 0:  # File systems limit the links to one file.
            PIL.Image.new("RGB", (WIDTH, HEIGHT)).save(original := path)
        else:
            path.hardlink_to(original)


def write_labels(folder: Path, format: str, images: int) -> Path:
    """Write `BOXES_PER_IMAGE` boxes for each image in one of `FORMATS`."""
    rng = np.random.default_rng(0)
    pool = [
        (f"class {i % CLASSES}", *box)
        for i, box in enumerate(rng.integers(1, HEIGHT // 2, (1009, 4)).tolist())
    ]

    def boxes(i: int) -> list[tuple]:
        return [pool[(BOXES_PER_IMAGE * i + k) % len(pool)] for k in range(BOXES_PER_IMAGE)]

    records = [FORMATS[format](f"{i:012d}.jpg", boxes(i)) for i in range(images)]
    if format == "LabelMe":
        (folder / "labels").mkdir()
        for i, record in enumerate(records):
            (folder / "labels" / f"{i:012d}.json").write_text(json.dumps(record))
    elif format == "CSV":
        (folder / "train.csv").write_text("filename,class,xmin,ymin,xmax,ymax\n" + "".join(records))
    else:
        (folder / "train.json").write_text(
            json.dumps(dict(enumerate(records)) if format == "VIA" else records)
        )
    return folder


def as_labelme(image: str, boxes: list[tuple]) -> object:
    shapes = [
        {"label": name, "points": [[x, y], [x + w, y + h]], "shape_type": "rectangle"}
        for name, x, y, w, h in boxes
    ]
    return {"shapes": shapes, "imagePath": image, "imageHeight": HEIGHT, "imageWidth": WIDTH}


def as_csv(image: str, boxes: list[tuple]) -> object:
    return "".join(f"{image},{name},{x},{y},{x + w},{y + h}\n" for name, x, y, w, h in boxes)


def as_label_studio(image: str, boxes: list[tuple]) -> object:
    values = (
        {"x": x / 5, "y": y / 5, "width": w / 5, "height": h / 5, "rectanglelabels": [name]}
        for name, x, y, w, h in boxes
    )
    result = [{"original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    return {"data": {"image": f"/data/local-files/?d=train/{image}"}, "annotations": [{"result": result}]}


def as_via(image: str, boxes: list[tuple]) -> object:
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": w, "height": h},
            "region_attributes": {"class": name},
        }
        for name, x, y, w, h in boxes
    ]
    return {"filename": image, "regions": regions}


def as_createml(image: str, boxes: list[tuple]) -> object:
    annotations = [
        {"label": name, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}
        for name, x, y, w, h in boxes
    ]
    return {"image": image, "annotations": annotations}


FORMATS = {
    "LabelMe": as_labelme,
    "CSV": as_csv,
    "Label Studio": as_label_studio,
    "VIA": as_via,
    "CreateML": as_createml,
}


def with_pycocotools(path: Path) -> object:
    with contextlib.redirect_stdout(None):
        return COCO(path)


def annotations_only(path: Path) -> object:
    return load_dataset(path, need_images=False)


def with_masks(path: Path) -> object:
    return load_dataset(path, need_images=False, task="masks")


def uncached(path: Path) -> object:
    os.environ["DETECTOR_CACHE"] = tempfile.mkdtemp(dir=os.environ["DETECTOR_CACHE"])
    return annotations_only(path)


def every_box(folder: Path) -> object:
    index = load_dataset(folder).splits["train"]
    assert len(index.boxes) == BOXES_PER_IMAGE * len(index)
    return index


def measure(load, path: Path) -> Cost:
    resident, before = psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF)
    loaded = load(path)
    after = resource.getrusage(resource.RUSAGE_SELF)
    del loaded
    peak = (after.ru_maxrss * 1024 - resident) / MB
    return Cost(after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime, peak)


def worker_growth(path: Path) -> list[float]:
    """In MB: the index, and the memory that a forked worker owns after 0, 1, 2 and 3 epochs."""
    index = load_dataset(path, need_images=False).splits["train"]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def epochs() -> None:
        for images in (1, *[len(index)] * 3):
            for i in range(images):
                # Not `index.path`: pathlib interns names, which copies Python's table of them, index or not.
                index.targets(i), index.files[i], index.image_id(i)
            results.put(psutil.Process().memory_full_info().uss / MB)

    worker = context.Process(target=epochs)
    worker.start()
    worker.join()
    return [len(pickle.dumps(index)) / MB, *(results.get() for _ in range(4))]


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(name: str, load, path: Path, baseline: Cost | None = None, repeats: int = 1) -> Cost:
    """The run with the median user time."""
    cost = sorted(in_fresh_process(measure, load, path) for _ in range(repeats))[(repeats - 1) // 2]
    line = f"  {name:<36}{cost.user:7.2f} s user {cost.system:6.2f} s system {cost.peak:6.0f} MB"
    if baseline:
        line += f"{cost.user / baseline.user:8.3f}× time {cost.peak / baseline.peak:6.2f}× memory"
    print(line, flush=True)
    return cost


def compare_formats(top: Path, most: int) -> None:
    """Load each format, with every image's header, at two sizes."""
    sizes = most // 10, most
    for images in sizes:
        (top / str(images)).mkdir()
        add_images(top / str(images), images)
    for format in FORMATS:
        print(format)
        baseline = None
        for images in sizes:
            with tempfile.TemporaryDirectory(dir=top) as folder:
                Path(folder, "images").symlink_to(top / str(images) / "train")
                in_fresh_process(write_labels, Path(folder), format, images)
                baseline = report(f"first load of {images:,} images", every_box, Path(folder), baseline)
                if images == most:
                    report("later load", every_box, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="share of COCO train's size")
    parser.add_argument("--with-images", action="store_true", help="also time reading every image's header")
    parser.add_argument("--formats", action="store_true", help=f"time {', '.join(FORMATS)} instead")
    args = parser.parse_args()
    images, boxes = round(IMAGES * args.scale), round(BOXES * args.scale)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["DETECTOR_CACHE"] = tempfile.mkdtemp(dir=folder)
        if args.formats:
            compare_formats(folder, round(FORMAT_IMAGES * args.scale))
            return

        path = in_fresh_process(generate, folder / "coco", images, boxes, True)
        print(f"{images:,} images, {boxes:,} boxes with polygons, {path.stat().st_size / MB:.0f} MB of JSON")
        baseline = report("pycocotools", with_pycocotools, path)
        report("first load", annotations_only, path, baseline)
        report("later load", annotations_only, path, baseline)
        report("first load, with masks", with_masks, path, baseline)
        report("later load, with masks", with_masks, path, baseline)
        size, *owned = (f"{value:.1f}" for value in in_fresh_process(worker_growth, path))
        print(f"  index: {size} MB; a worker's own memory after 0 to 3 epochs: {', '.join(owned)} MB")
        if args.with_images:
            add_images(folder / "coco", images)
            report("first load, checking every image", load_dataset, path, baseline)
            report("later load, checking every image", load_dataset, path, baseline)

        print("First load without polygons")
        small = in_fresh_process(generate, folder / "small", images, boxes, False)
        # A short run can fall wholly within a quiet or a busy spell; the long one averages over them.
        baseline = report(f"{boxes:,} boxes", uncached, small, repeats=7)
        large = in_fresh_process(generate, folder / "large", 10 * images, 10 * boxes, False)
        report(f"{10 * boxes:,} boxes, {10 * images:,} images", uncached, large, baseline)


if __name__ == "__main__":
    main()
