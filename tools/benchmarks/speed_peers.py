"""Loading beside Ultralytics, and training beside YOLOX: each side in turn, in a fresh process, on the same work."""

from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np

from detector.datasets import Dataset, load_dataset
from detector.datasets.write import write_dataset

ROUNDS = 3

# Ultralytics' warm-up fills its buffer of eight batches.
LOADING = "loading --size 640 --batch 16 --warmup 8 --steps 12 --in-trainer"
SAMPLES = {
    "A 640 sample with default augmentation, uncached": ("boxes", "--settings recipe=auto cache=off"),
    "… with mixup and rotation": ("boxes", "--mixup --settings recipe=auto cache=off"),
    "… with each side's default cache": ("boxes", "--settings recipe=auto"),
    "… with masks, uncached": ("masks", "--settings recipe=auto cache=off task=masks"),
}
TRAINING = {
    "nano at 416, batch 8": "training --model nano --size 416 --batch 8 --warmup 2 --steps 8",
    "s at 640, batch 4": "training --model s --size 640 --batch 4 --warmup 1 --steps 3",
}


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    photos = {task: listed_photos(data / "coco", task, folder / task) for task in ("boxes", "masks")}
    for work, (task, options) in SAMPLES.items():
        words = [*LOADING.split(), "--data", photos[task], *options.split()]
        theirs, ours, ratio = in_turns("peer_ultralytics", words, "cpu_ms")
        yield work, f"Ultralytics {theirs:.1f} ms", f"{ours:.1f} ms", f"{ratio:.2f}× as fast"
    for model, workload in TRAINING.items():
        words = [*workload.split(), "--data", data / "coco"]
        theirs, ours, ratio = in_turns("peer", words, "ms")
        work = f"Training {model}, wall time an image"
        yield work, f"YOLOX {theirs:.0f} ms", f"{ours:.0f} ms", f"{ratio:.2f}× as fast"
        theirs, ours = (harness.measure(side, words, memory=True)["peak_mb"] for side in ("peer", "ours"))
        yield "… peak memory", f"YOLOX {theirs / 1e3:.2f} GB", f"{ours / 1e3:.2f} GB", f"{ours / theirs:.2f}"


def in_turns(peer: str, words: list[object], figure: str) -> tuple[float, float, float]:
    """Return the medians of the peer's figure, of ours, and of their ratio."""
    harness.install_peer(peer)
    theirs, ours = np.transpose(
        [[harness.measure(side, words)[figure] for side in (peer, "ours")] for _ in range(ROUNDS)]
    )
    return np.median(theirs), np.median(ours), np.median(theirs / ours)


def listed_photos(coco: Path, task: str, folder: Path) -> Path:
    """Write 3,000 copies of the photos, which makes a large dataset, in YOLO's layout, which both loaders read."""
    photos = load_dataset(coco, task=task).splits["val"]
    splits = {"train": photos.select(np.arange(3000) % len(photos)), "val": photos.select([0])}
    write_dataset(Dataset("COCO", coco, photos.classes, splits), folder, "yolo", copy_images=True)
    return folder
