"""What the tasks cost in CPU time: a step beside one on boxes, and a sample with masks beside Ultralytics' own.

    python tools/benchmarks/task_costs.py DATA

DATA is as for `tasks.py`, and holds `coco` too. A step includes loading its batch. The sides take turns on one thread.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import harness
import numpy as np
import torch
from loguru import logger
from tasks import TASKS

from detector.checkpoint import load_checkpoint
from detector.datasets import Dataset, load_dataset
from detector.datasets.write import write_dataset
from detector.engine.step import StepInputs, TrainStep
from detector.engine.train import assemble
from detector.exp import Nano
from detector.exp.parse import parse_overrides
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.runtime.session import session
from detector.runtime.watchdog import Watchdog

WARMUP, STEPS, LISTED_PHOTOS = 2, 10, 400
LOADING = "loading --size 640 --batch 16 --warmup 8 --steps 10 --settings recipe=auto cache=off task=masks"


def stepper(data: Path, name: str, task: str) -> Callable[[], float]:
    """Return a function that takes a step of a benchmark's run with this task, and gives its CPU seconds."""
    exp = Nano().update(**parse_overrides(TASKS[name].settings.split()))
    exp.update(
        task=task, data_dir=data / TASKS[name].data, batch_size=8, seed=0, num_threads=1, data_num_workers=0
    )
    start, device = Start(weights=load_checkpoint(data / "weights/yolox_nano.pth")), torch.device("cpu")
    state, loader = assemble(resolve(exp.update(precision="fp32"), start, device), start, device)
    batches = loader.batches(state.schedule.plan, 0, state.model.pixels)
    train_step = TrainStep(state)

    def step() -> float:
        started = time.process_time()
        train_step(StepInputs.of([next(batches)], 1e-4))
        return time.process_time() - started

    return step


def sample_ms(coco: Path) -> list[float]:
    """Return Ultralytics' and our CPU time for a sample of COCO's photos, with their polygons in YOLO's layout."""
    photos = load_dataset(coco, task="masks").splits["val"]
    splits = {"train": photos.select(np.arange(LISTED_PHOTOS) % len(photos)), "val": photos.select([0])}
    harness.install_peer("peer_ultralytics")
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(
            Dataset("COCO", coco, photos.classes, splits), Path(folder, "all"), "yolo", copy_images=True
        )
        words = [*LOADING.split(), "--data", Path(folder, "all")]
        return [harness.measure(side, words)["cpu_ms"] for side in ("peer_ultralytics", "ours")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.resolve()
    logger.remove()
    print(
        harness.machine(),
        "",
        "| Work | Baseline, ms | With the task, ms | Ratio |",
        "|---" * 4 + "|",
        sep="\n",
    )
    for task in ("rotated", "keypoints", "masks"):
        with session("cpu", None, Watchdog(30)):
            sides = [stepper(data, task, each) for each in ("boxes", task)]
            turns = [[step() for step in sides] for _ in range(WARMUP + STEPS)][WARMUP:]
        boxes, own = (1000 * median(seconds) for seconds in zip(*turns, strict=True))
        print(f"| A step, {task} against boxes | {boxes:.0f} | {own:.0f} | {own / boxes:.2f} |", flush=True)
    theirs, ours = sample_ms(data / "coco")
    print(
        f"| A 640 sample with masks, against Ultralytics | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |"
    )


if __name__ == "__main__":
    main()
