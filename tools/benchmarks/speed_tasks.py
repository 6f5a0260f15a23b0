"""A step of each task beside one on boxes, with the loading of its batch. They take turns on one thread."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import harness
import torch
from loguru import logger
from tasks import TASKS

from detector.checkpoint import load_checkpoint
from detector.engine.step import StepInputs, TrainStep
from detector.engine.train import assemble
from detector.exp import Nano
from detector.exp.parse import parse_overrides
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.runtime.session import session
from detector.runtime.watchdog import Watchdog

WARMUP, STEPS = 2, 15


def stepper(data: Path, name: str, task: str) -> Callable[[], float]:
    """Return a function that takes a step of a benchmark's run with this task, and gives its CPU seconds."""
    exp = Nano().update(**parse_overrides(TASKS[name].settings.split()))
    exp.update(
        task=task, data_dir=data / TASKS[name].data, batch_size=8, seed=0, num_threads=1, data_num_workers=0
    )
    start, device = Start(weights=load_checkpoint(data / "weights/yolox_nano.pth")), torch.device("cpu")
    state, loader = assemble(resolve(exp, start, device), start, device)
    batches = loader.batches(state.schedule.plan, 0, state.model.pixels)
    train_step = TrainStep(state)

    def step() -> float:
        started = time.process_time()
        train_step(StepInputs.of([next(batches)], 1e-4))
        return time.process_time() - started

    return step


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    logger.disable("detector")
    for task in ("rotated", "keypoints", "masks"):
        with session("cpu", None, Watchdog(30)):
            sides = [stepper(data, task, each) for each in ("boxes", task)]
            turns = [[step() for step in sides] for _ in range(WARMUP + STEPS)][WARMUP:]
        boxes, own = (1000 * median(seconds) for seconds in zip(*turns, strict=True))
        yield (
            f"A step of nano with `task={task}`",
            f"Boxes {boxes:.0f} ms",
            f"{own:.0f} ms",
            f"{own / boxes:.2f}",
        )
