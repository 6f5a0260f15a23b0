"""A data set that draws its images, and shrinks them and their boxes as `pull_item` has since 0.2."""

import numpy as np
from yolox.data.datasets import Dataset

from tiny_base import TinyExp


class Blocks(Dataset):
    class_names = ("blue", "green")

    def __init__(self, first, count, img_size):
        super().__init__(img_size)
        self.ids = range(first, first + count)

    def __len__(self):
        return len(self.ids)

    def load_anno(self, index):
        return np.array([[index, 8, index + 24, 40, index % 2]], float)

    def pull_item(self, index):
        from yolox.data import get_yolox_datadir  # noqa: F401 - it must be there in a worker too

        image, labels = np.zeros((48, 64, 3), np.uint8), self.load_anno(index)
        x1, y1, x2, y2, channel = labels[0].astype(int)
        image[y1:y2, x1:x2, channel] = 255
        return image, labels, (96, 128), np.array([self.ids[index]])


class Exp(TinyExp):
    def __init__(self):
        super().__init__()
        self.num_classes = 2

    def get_dataset(self, cache=False, cache_type="ram"):
        return Blocks(0, 12, self.input_size)

    def get_eval_dataset(self, **kwargs):
        return Blocks(100, 4, self.test_size)
