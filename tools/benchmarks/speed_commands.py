"""How long the commands keep a user waiting: for help, for one photo, and for a video."""

import compileall
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import cv2
import harness

import detector
from detector.inference.video import VideoWriter

FRAMES, CORES, REPEATS = 300, 2, 3

# Each stage by itself, on a few frames at a time. It prints their CPU seconds.
STAGES = """
import sys, time
from itertools import islice
from pathlib import Path
import detector
from detector.inference.frames import read_frames
from detector.inference.inputs import find_inputs
from detector.inference.video import VideoWriter
from detector.resources import keep_freed_memory

keep_freed_memory()
model, frames = detector.load(sys.argv[1], device="cpu"), read_frames(find_inputs(sys.argv[2:]), 1)
seconds, video = dict.fromkeys(["decode", "network", "draw", "encode"], 0.0), None

def timed(stage, work):
    start = time.process_time()
    result = work()
    seconds[stage] += time.process_time() - start
    return result

while batch := timed("decode", lambda: list(islice(frames, model.batch_size))):
    found = timed("network", lambda: list(model.search(frame.image for frame in batch)))
    video = video or VideoWriter(Path("stages.mp4"), batch[0].rate, batch[0].image)
    for frame, detections in zip(batch, found):
        image = timed("draw", lambda: detections.draw(frame.image, channels="bgr"))
        timed("encode", lambda: video.write(image, frame.time, frame.duration))
timed("encode", video.close)
print(*seconds.values())
"""


class Finished(NamedTuple):
    cpu: float
    wall: float
    output: str


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    model, photo = data / "weights/yolox_nano.onnx", min((data / "coco/val2017").glob("*.jpg"))
    # As pip installs it, with bytecode.
    compileall.compile_dir(shutil.copytree(Path(detector.__file__).parent, folder / "detector"), quiet=1)

    def least(*words: object) -> Finished:
        return min(python(folder, *words) for _ in range(REPEATS))

    predict = "-m", "detector", "predict", "-c", model, "device=cpu"
    torch, one_photo = least("-c", "import torch, torchvision"), least(*predict, photo)
    for work, ours in {
        "`train --help`": least("-m", "detector", "train", "--help"),
        "A mistyped flag": least("-m", "detector", "train", "--resum"),
        "A mistyped setting": least("-m", "detector", "train", "-n", "yolox-s", "max_epoc=3"),
        "`predict` on one photo, nano as ONNX": one_photo,
    }.items():
        baseline = f"Importing torch and torchvision: {torch.cpu:.2f} s"
        yield work, baseline, f"{ours.cpu:.2f} s", f"{ours.cpu / torch.cpu:.2f}"

    video = pan_over(photo, folder / "pan.mp4")
    stages = [float(each) for each in python(folder, "-c", STAGES, model, video, alone=True).output.split()]
    allowed = FRAMES * CORES / sum(stages)
    # The start of the command is the row above.
    rate = (FRAMES - 1) / (python(folder, *predict, video).wall - one_photo.wall)
    each = "decode {:.0f}, network {:.0f}, draw {:.0f}, encode {:.0f} ms".format(
        *(1000 * seconds / FRAMES for seconds in stages)
    )
    yield (
        f"`predict` on 1080p video with its annotated copy, nano as ONNX, {CORES} cores",
        f"What its stages' CPU times allow ({each}): {allowed:.1f} frames/s",
        f"{rate:.1f} frames/s",
        f"{rate / allowed:.2f}",
    )


def python(folder: Path, *words: object, alone: bool = False) -> Finished:
    """Run Python on `CORES` cores, or `alone` on one, where no library spends time on sharing out its work."""
    cores = sorted(os.sched_getaffinity(0))[: 1 if alone else CORES]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    process = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=environment | {"PYTHONPATH": str(folder)},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        capture_output=True,
        text=True,
    )
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    is_mistyped = "--resum" in words or "max_epoc=3" in words
    assert process.returncode == (2 if is_mistyped else 0), process.stderr
    return Finished(sum(after[:2]) - sum(before[:2]), wall, process.stdout)


def pan_over(photo: Path, path: Path) -> Path:
    """Write a 1080p video of a camera that moves across a photo."""
    scene = cv2.resize(cv2.imread(str(photo)), (1920 + 3 * FRAMES, 1080 + FRAMES))
    video = VideoWriter(path, Fraction(30), scene[:1080, :1920])
    for number in range(FRAMES):
        video.write(scene[number:, 3 * number :][:1080, :1920].copy(), number / 30, 1 / 30)
    video.close()
    return path
