"""Pieces of experiment files, and what an experiment makes of them."""

import textwrap

import torch

from detector.exp.data import load_sources
from detector.exp.network import build_network

HEAD = "from yolox.data import *; from yolox.models import *; from yolox.evaluators import *"
DRAWN = """
    class Drawn:
        def __len__(self): return 3
        def pull_item(self, i): return {}
"""


def loader(mosaic="", transform="TrainTransform()", sampler="InfiniteSampler(len(data))", options=""):
    return f"""
        def get_data_loader(self, batch_size, is_distributed):
            data = MosaicDetection(COCODataset(), self.input_size, preproc={transform}, {mosaic})
            return DataLoader(data, batch_sampler=YoloBatchSampler({sampler}, batch_size), {options})
    """


def model(change):
    return f"def get_model(self):\n    model = super().get_model()\n    {change}\n    return model"


def data_of(exp, splits=("train", "val")):
    [dataset] = load_sources(exp, splits).values()
    return dataset


def pixels_of(exp):
    return build_network(exp, torch.device("cpu"), None).pixels


def drawn(item):
    head = "import random, numpy as np\nimage = np.zeros((64, 64, 3), 'uint8')\n" + textwrap.dedent(DRAWN)
    return "def get_dataset(self): return Drawn()", head.format(item)
