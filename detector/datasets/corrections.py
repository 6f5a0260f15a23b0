"""A later folder's labels of an image replace an earlier folder's, which is how corrections come back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detector.datasets.analysis.copies import copies_among, originals_of
from detector.datasets.images.digests import image_digests
from detector.datasets.index import Dataset, Index, join_classes, join_indexes
from detector.datasets.spelling import spelled_as
from detector.datasets.unchanged import unchanged_prelabels


def among_earlier(index: Index, earlier: Sequence[Index]) -> NDArray[np.bool_]:
    """Return which images of `index` belong to an earlier folder.

    A folder that shares no class with this one labels other things in them, so neither corrects the other.
    """
    found = np.zeros(len(index), np.bool_)
    for other in earlier:
        if set(spelled_as(index.classes, other.classes)) & set(other.classes):
            found |= copies_among(index, other)
    return found


def corrected(dataset: Dataset, whole: Index, later: Index) -> Dataset:
    """Give the images of a dataset, all of which are in `whole`, the labels that they have in a `later` folder.

    Each stays in its split, so a corrected validation image is never trained on. Pre-labels correct nothing.
    """
    corrections = later.select(among_earlier(later, [whole]) & ~unchanged_prelabels(later))
    if not len(corrections):
        return dataset
    classes = join_classes(
        [dataset.classes, [later.classes[label] for label in np.unique(corrections.labels)]]
    )
    splits = {
        split: _replaced(index.with_classes(classes), corrections.with_classes(classes))
        for split, index in dataset.splits.items()
    }
    return replace(dataset, classes=classes, splits=splits)


def _replaced(index: Index, corrections: Index) -> Index:
    """A tool may have resized an image, so it comes with its labels. Its place, its name and its id stay."""
    digests, originals = image_digests(index), originals_of(corrections, index).tolist()
    successors = {digests[original]: len(index) + i for i, original in enumerate(originals) if original >= 0}
    if not successors:
        return index
    both = join_indexes([index, corrections])
    chosen = both.select([successors.get(digest, i) for i, digest in enumerate(digests)])
    return replace(chosen, names=index.names, ids=index.ids, id_is_number=index.id_is_number)
