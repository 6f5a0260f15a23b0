"""`compile=true` for nano at 416 on one thread: the CPU time to the first step from a cold cache, and then a step's.

A fresh process with an empty cache measures both. Its steps leave out loading, and take turns on the same batches.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import harness
import torch
from loguru import logger

from detector.checkpoint import load_checkpoint
from detector.engine.step import StepInputs, TrainStep
from detector.engine.train import assemble
from detector.exp import Nano
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.runtime.session import session
from detector.runtime.trial import check_compiler
from detector.runtime.watchdog import Watchdog

STEPS = 9


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        # torch keeps its precompiled headers under TMPDIR, whatever its cache is.
        cold = {"TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, __file__, data]
        done = subprocess.run(command, env=os.environ | cold, stdout=subprocess.PIPE, check=True)
    first, eager, compiled = json.loads(done.stdout)
    yield "`compile=true`, nano at 416, to the first step from a cold cache", "", f"{first:.0f} s", ""
    yield (
        "… its later steps",
        f"Eager {1000 * eager:.0f} ms",
        f"{1000 * compiled:.0f} ms",
        f"{eager / compiled:.2f}× as fast",
    )


def measure(data: Path) -> tuple[float, float, float]:
    logger.disable("detector")
    start, cpu = Start(weights=load_checkpoint(data / "weights/yolox_nano.pth")), torch.device("cpu")
    exp = Nano().update(data_dir=data / "aquarium", input_size=416, batch_size=8, seed=0, cache="off")
    exp.update(multiscale_range=0, num_threads=1, data_num_workers=0)

    def trainee(compiled: bool) -> tuple[TrainStep, Iterator[StepInputs]]:
        state, loader = assemble(resolve(exp.update(compile=compiled), start, cpu), start, cpu)
        batches = loader.batches(state.schedule.plan, state.schedule.total_steps // 2, state.model.pixels)
        return TrainStep(state), (StepInputs.of([batch], 1e-4) for batch in batches)

    def seconds(step: TrainStep, inputs: StepInputs) -> float:
        started = time.process_time()
        step(inputs)
        return time.process_time() - started

    with session("cpu", None, Watchdog(30)):
        check_compiler(cpu)
        compiled, inputs = trainee(compiled=True)
        compiled(next(inputs))
        first = sum(os.times()[:4])  # With the compilers that this process has run.
        eager, _ = trainee(compiled=False)
        turns = [(seconds(eager, each), seconds(compiled, each)) for each in islice(inputs, 1 + STEPS)][1:]
    return first, *map(median, zip(*turns, strict=True))


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
