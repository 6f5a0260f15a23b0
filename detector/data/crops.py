"""Training on crops: images keep the scale that evaluation shows them at, and a sample shows only a part of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from detector.boxes import hulls
from detector.data.geometry import Matrix, Tile, frame, scaling, translation
from detector.datasets.index import Index
from detector.images import Size
from detector.standalone import letterbox_ratio

_Vector = NDArray[np.float64]

_ANYWHERE = 0.2
"""The share of crops that are placed without regard to the boxes, so that the background is learnt too."""


@dataclass(frozen=True)
class Crops:
    """Makes a `TrainDataset` draw crops at the scale of evaluation. The fields are the settings of the same names."""

    input_size: Size
    test_size: Size
    test_tile: int = 0

    def tile(
        self, index: Index, image: int, region: _Vector, then: Matrix, size: Size, rng: np.random.Generator
    ) -> Tile:
        """Fill a corner box of the layout with a crop of `image`. `then` maps the layout to a sample of `size`."""
        visible = hulls(frame(size), np.linalg.inv(then))
        start, end = region.reshape(2, 2).clip(visible[:2], visible[2:])
        scale = self._scale(index.sizes[image].tolist(), size)
        extent = (end - start) / scale
        corner = _place(index, image, extent, rng).round()  # On whole pixels, a scale of 1 blurs nothing.
        crop = np.array([corner, corner + extent]).clip(0, index.sizes[image, ::-1]).ravel()
        return Tile(image, crop, then @ translation(*start) @ scaling(scale, scale) @ translation(*-corner))

    def _scale(self, image_size: Sequence[int], size: Size) -> float:
        """Return how much an image is resized in a sample of `size`, with which multiscale training lets it grow."""
        whole = letterbox_ratio(image_size, self.test_size)
        evaluated = max(whole, min(self.test_size) / self.test_tile) if self.test_tile else whole
        # An aspect bucket is narrower on one side only, which changes no scale.
        return evaluated * max(size[0] / self.input_size[0], size[1] / self.input_size[1])


def _place(index: Index, image: int, extent: _Vector, rng: np.random.Generator) -> _Vector:
    """Draw the top-left (x, y) of a crop whose (width, height) in the image's pixels is `extent`.

    Most crops hold one chosen box, anywhere in them. The rarer its class, the likelier a box is chosen.
    """
    objects = index.objects(image)
    spare = index.sizes[image, ::-1] - extent
    first, last = np.minimum(spare, 0), np.maximum(spare, 0)
    if rng.random() >= _ANYWHERE and len(objects):
        weights = _rarity(index)[objects.labels]
        box = objects.boxes[rng.choice(len(objects), p=weights / weights.sum())]
        first, last = np.sort([box[2:] - extent, box[:2]], axis=0).clip(first, last)
    return first + rng.random(2) * (last - first)


@lru_cache(maxsize=16)
def _rarity(index: Index) -> NDArray[np.float64]:
    return 1 / np.maximum(np.bincount(index.labels[~index.crowd]), 1)
