"""The data layer: from a dataset's index to augmented batches on the device.

A batch is a function of (seed, step), whatever the number of workers, which is what makes resuming exact.
Built-in augmentation is planned in `augment` and drawn in `render`; `transform` runs a custom one.
"""

from detector.data.augment import Augmentation
from detector.data.buckets import AspectRatioBatchSampler, BucketBatchSampler, LengthBatchSampler
from detector.data.dataset import TrainDataset, collate
from detector.data.fetcher import Fetcher
from detector.data.loader import DataLoader, IterLoader
from detector.data.mixing import MetaLoader, RankGroups
from detector.data.multiscale import random_resize
from detector.data.prefetcher import DataPrefetcher
from detector.data.samplers import InfiniteSampler, YoloBatchSampler
from detector.data.transform import Transform
from detector.structures import Batch, Sample

__all__ = [
    "AspectRatioBatchSampler",
    "Augmentation",
    "Batch",
    "BucketBatchSampler",
    "DataLoader",
    "DataPrefetcher",
    "Fetcher",
    "InfiniteSampler",
    "IterLoader",
    "LengthBatchSampler",
    "MetaLoader",
    "RankGroups",
    "Sample",
    "TrainDataset",
    "Transform",
    "YoloBatchSampler",
    "collate",
    "random_resize",
]
