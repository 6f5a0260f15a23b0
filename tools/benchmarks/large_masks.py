"""The memory that 100 large masks take in a photo of 48 megapixels, on Linux.

    python tools/benchmarks/large_masks.py

A stand-in for the network gives ellipses whose sides are from a quarter to all of the photo's.
"""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from detector.standalone import Found, InferenceOptions, postprocess, search
from detector.structures import Detections
from detector.tasks import Masks

PHOTO, INPUT, OBJECTS = (6000, 8000), (480, 640), 100


class Ellipses:
    """Each object has a class and a prototype of its own."""

    resizable = False

    def detect(self, images: Any, options: InferenceOptions) -> list[Found]:
        size, own = np.array(INPUT[::-1]), np.eye(OBJECTS)
        sides = np.linspace(0.25, 1, OBJECTS)[:, None] * size
        centres = sides / 2 + np.random.default_rng(0).random((OBJECTS, 2)) * (size - sides)
        cells = 4 * np.indices((INPUT[0] // 4, INPUT[1] // 4))[::-1] + 2
        prototypes = 1 - np.square(2 * (cells - centres[..., None, None]) / sides[..., None, None]).sum(
            axis=1
        )
        output = np.hstack([centres, sides, np.ones((OBJECTS, 1)), own])
        outputs = [each.astype(np.float32) for each in (output, own, prototypes)]
        return [postprocess(outputs, options, Masks().geometry, INPUT)]


def peak() -> float:
    """Return the most resident memory so far, in megabytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


@contextmanager
def measured(name: str, baseline: float) -> Iterator[None]:
    """Print how far the peak has risen above the baseline, and the processor time."""
    started = time.process_time()
    yield
    print(f"{name}: {peak() - baseline:.0f} MB, {time.process_time() - started:.0f} s")


def main() -> None:
    photo = np.full((*PHOTO, 3), 90, np.uint8)
    baseline = peak()
    with measured("Prediction", baseline):
        [found] = search(Ellipses(), [photo], InferenceOptions(INPUT, agnostic=False), batch_size=1)
        detections = Detections.from_found(found, PHOTO, (), Masks())
    with measured("Drawing", baseline):
        detections.draw(photo, channels="bgr")
    areas = [mask.area / 1e6 for mask in detections.shapes]
    print(f"{len(areas)} masks of {min(areas):.0f} to {max(areas):.0f} megapixels")


if __name__ == "__main__":
    main()
