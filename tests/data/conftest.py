import cv2
import numpy as np
import pytest

from detector.datasets import Index, Record
from detector.datasets.images.store import ImageStore


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    """Black images of many shapes. An object of class c is a solid block in channel c, filling its box."""
    folder, rng, records = tmp_path_factory.mktemp("blocks"), np.random.default_rng(0), []
    sizes = [(90, 120), (120, 90), (64, 64), (51, 173), (600, 800), (40, 30), (100, 100), (77, 131)]
    for number, (height, width) in enumerate(sizes):
        image, boxes = np.zeros((height, width, 3), np.uint8), []
        for label in range(3 * (number != 6)):  # One image is background.
            top = label * height // 3 + int(rng.integers(height // 12))
            left = int(rng.integers(width // 2))
            boxes.append((left, top, left + int(rng.integers(width // 5, width // 2)), top + height // 5))
            image[top : boxes[-1][3], left : boxes[-1][2], label] = 255
        cv2.imwrite(str(folder / f"{number}.png"), image)
        records.append(Record(folder / f"{number}.png", (height, width), boxes, range(len(boxes))))
    return ImageStore(Index.from_records(["blue", "green", "red"], records), (192, 192))
