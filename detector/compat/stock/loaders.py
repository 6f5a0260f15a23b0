"""Stands in for YOLOX's transforms, samplers, loader and evaluators, with the arguments of every release."""

import random
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

import numpy as np
import torch.utils.data

from detector.compat.stock.arguments import stock_arguments, unknown_argument
from detector.compat.stock.inference import CHANNELS_FIRST, Floats, network_input, normalised_rgb
from detector.errors import SettingError
from detector.images import Image, Size
from detector.pixels import LEGACY_PIXELS, PixelFormat

_Range = tuple[float, float]
_ONLY_RECORDS = (
    "{} only records its arguments, since our own loader augments. Read plain samples with the dataset's pull_item, "
    "and see augmented ones with `detector preview`."
)


class Transform:
    """Records a transform's arguments. Their order changed in August 2021; the first one's value tells which."""

    def __init__(self, order: Sequence[str], known: Sequence[str], *values: Any, **named: Any) -> None:
        if unknown := [*(name for name in named if name not in known), *values[len(order) :]]:
            raise unknown_argument(type(self).__name__, unknown[0], known)
        vars(self).update(zip(order, values, strict=False), **named)

    @property
    def pixels(self) -> PixelFormat | None:
        """The pixel format that the arguments state, or None for YOLOX's present one."""
        given = vars(self)
        if "rgb_means" in given or "std" in given:
            return normalised_rgb(given.get("rgb_means"), given.get("std"))
        return LEGACY_PIXELS if given.get("legacy") else None


class TrainTransform(Transform):
    """Records the flip and HSV probabilities of training."""

    max_labels: int | None = None
    flip_prob, hsv_prob = 0.5, 1.0
    p = 0.5
    """2021's, where it had no effect."""

    def __init__(self, *values: Any, **named: Any) -> None:
        old, new = ("p", "rgb_means", "std", "max_labels"), ("max_labels", "flip_prob", "hsv_prob")
        super().__init__(old if values and values[0] <= 1 else new, old + new, *values, **named)

    def __call__(self, *_: Any) -> NoReturn:
        raise SettingError(_ONLY_RECORDS.format("TrainTransform"))


class ValTransform(Transform):
    """Letterboxes an image into the pixel format of evaluation."""

    swap = CHANNELS_FIRST

    def __init__(self, *values: Any, **named: Any) -> None:
        old, new = ("rgb_means", "std", "swap"), ("swap", "legacy")
        is_old = values and (values[0] is None or sorted(values[0]) != [0, 1, 2])
        super().__init__(old if is_old else new, old + new, *values, **named)

    def __call__(self, img: Image, res: Any, input_size: Size) -> tuple[Floats, Floats]:
        """Return the fp32 (3, height, width) input, and a row of zeros in place of the labels `res`."""
        return network_input(img, input_size, self.pixels or PixelFormat(), self.swap), np.zeros((1, 5))


@stock_arguments
@dataclass
class MosaicDetection:
    """Records a dataset with the arguments of mosaic and mixup."""

    dataset: Any
    img_size: Size
    mosaic: bool = True
    preproc: Any = None
    degrees: float = 10.0
    translate: float = 0.1
    mosaic_scale: _Range = (0.5, 1.5)
    mixup_scale: _Range = (0.5, 1.5)
    shear: float = 2.0
    _: KW_ONLY  # From here on, the order differs between releases.
    enable_mixup: bool = True
    mosaic_prob: float = 1.0
    mixup_prob: float = 1.0
    perspective: float = 0.0
    scale: _Range | None = None
    mscale: _Range | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> NoReturn:
        raise SettingError(_ONLY_RECORDS.format("MosaicDetection"))


@stock_arguments
@dataclass
class InfiniteSampler:
    """Records how the training images are shuffled."""

    size: int
    shuffle: bool = True
    seed: int | None = 0
    rank: int = 0
    world_size: int = 1


@stock_arguments
@dataclass
class YoloBatchSampler:
    """Records the batch size, and whether mosaic is on."""

    sampler: Any
    batch_size: int
    drop_last: bool = False
    _: KW_ONLY
    input_dimension: Size | None = None
    mosaic: bool = True


@stock_arguments
class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's loader, which our training reads but never iterates. `random_resize` tells it the size."""

    input_dim: Size | None = None

    def change_input_dim(self, multiple: int | Size = 32, random_range: Size | None = (10, 19)) -> Size:
        """Set and return the input size: `multiple` times a number drawn from `random_range`."""
        factor = 1 if random_range is None else random.randint(*random_range)
        height, width = (multiple, multiple) if isinstance(multiple, int) else multiple
        self.input_dim = factor * height, factor * width
        return self.input_dim


def worker_init_reset_seed(worker_id: int) -> None:
    """Do nothing, since our workers draw from each sample's own seed."""


@dataclass
class Evaluator:
    """Records the loader, the test size and the thresholds of evaluation."""

    dataloader: Any
    img_size: Size
    confthre: float
    nmsthre: float
    num_classes: int

    def evaluate(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, and name the way to evaluate."""
        raise SettingError(
            f"{type(self).__name__} only records its arguments. To score a checkpoint, call "
            "detector.evaluate(detector.compat.load_experiment(file), ckpt)."
        )


@stock_arguments
@dataclass
class COCOEvaluator(Evaluator):
    """Asks for COCO's metrics."""

    testdev: bool = False
    per_class_AP: bool = True
    per_class_AR: bool = False


@stock_arguments
class VOCEvaluator(Evaluator):
    """Asks for Pascal VOC's metrics too."""
