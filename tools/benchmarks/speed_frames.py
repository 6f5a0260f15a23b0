"""The peak memory of training on frames of 8000×6000, of caching them, and of checking them."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import harness
import numpy as np

from detector.datasets.images.cache import reclaim_memory

FRAME, CELL = (6000, 8000), 400
TRAIN = "-m detector train -n yolox-nano -b 8 cache=off device=cpu data_num_workers=0 print_interval=1 seed=0"
FILL = f"""
import sys
from detector.datasets import ImageStore, load_dataset
ImageStore(load_dataset(sys.argv[1]).splits["train"], {FRAME}, "ram")
"""


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    jpegs, pngs = frames(data, folder / "jpegs", ".jpg", 17), frames(data, folder / "pngs", ".png", 9)
    train = [*TRAIN.split(), f"data_dir={jpegs}", f"output_dir={folder}"]
    check = ["-m", "detector", "check", pngs, "--output", folder / "sheets"]
    for work, words, until in [
        ("Training nano on crops of 8000×6000 frames, uncached", train, r"step 4\b"),
        ("Filling the cache with 16 such frames, beyond the cache", ["-c", FILL, jpegs], "Cached 16 of"),
        ("`check` on nine such PNGs", check, "Look over"),
    ]:
        yield f"{work}, peak memory", "", f"{peak_bytes(words, until) / 1e9:.2f} GB", ""
    reclaim_memory()


def frames(data: Path, folder: Path, suffix: str, count: int) -> Path:
    """Write frames that are patchworks of photos, with small boxes, in YOLO's layout. The first is for validation."""
    files, rng = sorted((data / "coco/val2017").iterdir()), np.random.default_rng(0)
    photos = np.stack([cv2.resize(cv2.imread(str(file)), (CELL, CELL)) for file in files[:50]])
    for number in range(count):
        image, labels = (folder / kind / ("train" if number else "val") for kind in ("images", "labels"))
        image.mkdir(parents=True, exist_ok=True), labels.mkdir(parents=True, exist_ok=True)
        cells = photos[rng.integers(len(photos), size=np.floor_divide(FRAME, CELL))]
        cv2.imwrite(str(image / f"{number}{suffix}"), cells.swapaxes(1, 2).reshape(*FRAME, 3))
        boxes = (f"0 {x} {y} 0.003 0.004\n" for x, y in rng.uniform(0.1, 0.9, (30, 2)))
        (labels / f"{number}.txt").write_text("".join(boxes))
    return folder


def peak_bytes(words: list[object], until: str) -> int:
    """Run Python until its output matches. A cache that has only been written is no part of its memory."""
    with tempfile.NamedTemporaryFile() as log:
        command, peak = [sys.executable, "-u", *map(str, words)], 0
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            while not re.search(until, Path(log.name).read_text()) and process.poll() is None:
                with suppress(TypeError):  # It has just ended.
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
                time.sleep(0.05)
            process.kill()
        if not re.search(until, output := Path(log.name).read_text()):
            raise RuntimeError(f"{words} failed:\n{output[-3000:]}")
    return peak
