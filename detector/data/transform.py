"""Custom augmentation: running the function from `Exp.get_transform` reproducibly, and checking its result."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from detector.boxes import clip
from detector.data.geometry import frame
from detector.data.seeding import keyed_rng, keyed_seed
from detector.datasets.summary import MIN_BOX
from detector.errors import SettingError
from detector.objects import split_targets
from detector.structures import UNMOVED, Sample, shapes_left_behind

Transform = Callable[[Sample, np.random.Generator], Sample]
"""A custom augmentation. It may change a sample's pixels and boxes, in place too, but not the image's size."""


@dataclass
class TransformRunner:
    """Calls a `Transform` so that its result depends on the sample's place in the stream alone."""

    function: Transform
    num_classes: int

    def __call__(self, sample: Sample) -> Sample:
        """Return the transformed sample, with its boxes clipped to the image and those of a pixel or less dropped.

        Raises `SettingError` if the function returns anything that cannot be trained on. A sample with
        pseudo-labels stays as it is if the function adds, drops or relabels a box, which `certainty` cannot follow.
        """
        shape, original = sample.image.shape, None if sample.certainty is None else copy.deepcopy(sample)
        boxes, points = sample.boxes, sample.task.points(sample.shapes)[0].copy()
        with seeded_global_generators(keyed_seed(sample.seed, "global generators") % 2**32):
            result = self.function(sample, keyed_rng(sample.seed, "transform"))
        if fault := _find_fault(result, shape, self.num_classes):
            raise SettingError(f"The function from get_transform returned {fault}")
        if sample.shapes is not None and _left_shapes_behind(boxes, points, result):
            raise SettingError(shapes_left_behind(sample.task))
        if original is not None and not np.array_equal(result.labels, original.labels):
            return original
        objects = result.objects.clipped(frame(shape))
        # Rounding is no reason to change a box's bits.
        if not np.allclose(objects.boxes, result.boxes, atol=UNMOVED):
            result = replace(result, targets=objects.to_targets())
        kept = split_targets(result.targets)[1][:, 2:].min(axis=1) > MIN_BOX
        return replace(
            sample,
            image=result.image.copy(),  # It may be a reversed view, or a buffer that the function uses again.
            targets=result.targets[kept].astype(np.float32),
            certainty=None if sample.certainty is None else sample.certainty[kept],
            shapes=objects[kept].shapes,
        )

    def __getstate__(self) -> bytes:
        """Pickle the function by value, so that lambdas and closures reach spawned workers too."""
        return cloudpickle.dumps((self.function, self.num_classes))

    def __setstate__(self, state: bytes) -> None:
        self.function, self.num_classes = cloudpickle.loads(state)


@contextmanager
def seeded_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU for a while: torchvision draws from the last."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            # The seeds differ because the three share an algorithm, and would draw alike.
            random.seed(seed)
            np.random.seed(seed ^ 1)  # noqa: NPY002
            torch.default_generator.manual_seed(seed ^ 2)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _left_shapes_behind(boxes: NDArray[np.floating], points: NDArray[np.floating], result: Sample) -> bool:
    """Whether a transform changed the boxes past `Sample.replace`, as by writing into `targets`."""
    if result.shapes is None or len(result.shapes) != len(result.targets):
        return True
    inside = clip(result.boxes, frame(result.image.shape))  # The box around a cut rotated one juts out.
    has_moved = inside.shape == boxes.shape and not np.allclose(inside, boxes, atol=UNMOVED)
    return has_moved and len(points) > 0 and np.array_equal(result.task.points(result.shapes)[0], points)


def _find_fault(result: object, shape: tuple[int, ...], num_classes: int) -> str | None:
    """Say what is wrong with a transform's result, and the remedy. `shape` is that of the image it was given."""
    if not isinstance(result, Sample):
        return f"{_describe(result)}, not a Sample. End it with `return sample.replace(image=...)`."
    image, targets = result.image, result.targets
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape != shape:
        return (
            f"an image that is {_describe(image)}, but was given a uint8 array of shape {shape}. Keep the type and "
            "the size, which a whole batch shares: resize or pad after a crop, and leave normalising to the trainer."
        )
    if not isinstance(targets, np.ndarray) or targets.dtype.kind not in "fiu" or targets.shape[1:] != (5,):
        return f"targets that are {_describe(targets)}, not an (n, 5) array. Use `sample.replace(boxes=...)`."
    labels, boxes = split_targets(targets)
    if not np.isfinite(boxes).all() or not np.isfinite(result.task.points(result.shapes)[0]).all():
        return "a box with a NaN or an infinite coordinate. Drop such boxes, with their labels."
    if (boxes[:, 2:] < 0).any():
        return "a box of negative width or height. Corners are x1, y1, x2, y2: swap them after a flip."
    if unknown := set(labels.tolist()) - set(range(num_classes)):
        return f"the class {min(unknown):g}, but the dataset's classes are numbered 0 to {num_classes - 1}."
    return None


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"a {value.dtype} {type(value).__name__} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
