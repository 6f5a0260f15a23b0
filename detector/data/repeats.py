"""Repeat-factor sampling (Gupta et al., LVIS, 2019): images of rare classes are seen more often."""

import numpy as np

from detector.data.seeding import keyed_rng
from detector.datasets import Index


def repeat_rare(index: Index, threshold: float, seed: int) -> Index:
    """List each image sqrt(threshold / f) times, where f is the share of images that show its rarest class."""
    shown = np.unique(np.column_stack([index.owners(), index.labels])[~index.crowd], axis=0)
    images, labels = shown.T
    frequency = np.bincount(labels)[labels] / len(index)
    factors = np.ones(len(index))
    np.maximum.at(factors, images, np.sqrt(threshold / frequency))
    # A fraction is the chance of one more.
    repeats = (factors + keyed_rng(seed, "repeats").random(len(index))).astype(int)
    return index.select(np.repeat(np.arange(len(index)), repeats))
