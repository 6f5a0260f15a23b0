"""The data layer: from a dataset's index to augmented batches on the device.

A batch is a function of (seed, step), whatever the number of workers, which is what makes resuming exact.
Built-in augmentation is planned in `augment` and drawn in `render`; `transform` runs a custom one.
"""

from detector.data.augment import Augmentation
from detector.data.buckets import AspectRatioBatchSampler, BucketBatchSampler, LengthBatchSampler
from detector.data.crops import Crops
from detector.data.dataset import TrainDataset, collate
from detector.data.fetcher import Fetcher
from detector.data.loader import DataLoader, IterLoader
from detector.data.loaders.builders import (
    create_image_text_dataloaders,
    create_length_grouped_video_text_dataloader,
    create_mixed_dataloaders,
)
from detector.data.mixing import MetaLoader, MetaLoader_rs, RankGroups
from detector.data.multiscale import random_resize
from detector.data.prefetcher import DataPrefetcher
from detector.data.samplers import InfiniteSampler, YoloBatchSampler
from detector.data.transform import Transform

__all__ = [
    "AspectRatioBatchSampler",
    "Augmentation",
    "BucketBatchSampler",
    "Crops",
    "DataLoader",
    "DataPrefetcher",
    "Fetcher",
    "InfiniteSampler",
    "IterLoader",
    "LengthBatchSampler",
    "MetaLoader",
    "MetaLoader_rs",
    "RankGroups",
    "TrainDataset",
    "Transform",
    "YoloBatchSampler",
    "collate",
    "create_image_text_dataloaders",
    "create_length_grouped_video_text_dataloader",
    "create_mixed_dataloaders",
    "random_resize",
]
