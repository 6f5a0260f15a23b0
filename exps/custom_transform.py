"""Custom augmentation with torchvision's v2 transforms, which move the boxes along with the pixels."""

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from detector.data import Transform
from detector.exp import Nano
from detector.structures import Sample

PIPELINE = v2.Compose(
    [
        v2.RandomPerspective(distortion_scale=0.3, p=0.5, fill=114),
        v2.ColorJitter(contrast=0.3),
        v2.RandomGrayscale(p=0.1),
    ]
)


def augment(sample: Sample, rng: np.random.Generator) -> Sample:
    """torchvision draws from torch's global generator, which is seeded for each sample, so `rng` is not needed."""
    image = torch.from_numpy(sample.image).permute(2, 0, 1).flip(0)  # (3, height, width), BGR to RGB
    boxes = tv_tensors.BoundingBoxes(sample.boxes, format="XYXY", canvas_size=sample.image.shape[:2])
    image, boxes = PIPELINE(image, boxes)
    return sample.replace(image=image.flip(0).permute(1, 2, 0), boxes=boxes)


class Exp(Nano):
    data_dir = "datasets/bccd"
    max_epoch = 30

    def get_transform(self) -> Transform:
        return augment
