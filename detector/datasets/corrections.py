"""A later folder's labels of an image replace an earlier folder's, which is how corrections come back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detector.boxes import iou
from detector.datasets.analysis.copies import lookalikes, originals_of
from detector.datasets.analysis.groups import plain_stem
from detector.datasets.images.digests import image_digests
from detector.datasets.index import Dataset, Index, join_classes, join_indexes
from detector.datasets.moving import resized, turned
from detector.datasets.spelling import spelled_as
from detector.datasets.tasks import allowed_tasks
from detector.datasets.unchanged import unchanged_prelabels
from detector.errors import DataError, some_of
from detector.standalone import ONE_OBJECT_IOU
from detector.tasks import task_named


def among_earlier(index: Index, earlier: Sequence[Index]) -> NDArray[np.bool_]:
    """Return which images of `index` belong to an earlier folder."""
    found = np.zeros(len(index), np.bool_)
    for other in earlier:
        found |= _predecessors(index, other) >= 0
    return found


def corrected(dataset: Dataset, whole: Index, later: Index, task: str) -> Dataset:
    """Give the images of a dataset, all of which are in `whole`, the labels that they have in a `later` folder.

    Each stays in its split, so a corrected validation image is never trained on. Pre-labels correct nothing.
    """
    predecessors = _predecessors(later, whole)
    chosen = (predecessors >= 0) & ~unchanged_prelabels(later)
    if not chosen.any():
        return dataset
    old, new = whole.select(predecessors[chosen]), later.select(chosen)
    if len(new.boxes) and task in allowed_tasks([old]) and task not in allowed_tasks([later]):
        raise DataError(
            f"task={task} needs {task_named(task).needs}. {dataset.root} has them, but its corrections do not, and "
            f"would replace them: {some_of(new.files, 3)}. Correct those in a format that holds them, such as COCO's."
        )
    if old.difficult.any() and not later.difficult.any():
        new = _still_difficult(new, old)
    new = _completed(new, old, knows_crowds=bool(later.crowd.any()))
    classes = join_classes([dataset.classes, [new.classes[label] for label in np.unique(new.labels)]])
    splits = {
        split: _replaced(index.with_classes(classes), new.with_classes(classes), image_digests(old))
        for split, index in dataset.splits.items()
    }
    return replace(dataset, classes=classes, splits=splits)


def _predecessors(later: Index, earlier: Index) -> NDArray[np.int64]:
    """Return, for each image of `later`, its position in `earlier`, or -1.

    Pixels alone cannot tell a copy from a fixed camera's next frame, and harsh resizing hides one. So the name decides
    where there are several lookalikes, and vouches for one of another size. A folder that shares no class with the
    earlier one labels other things, and corrects nothing.
    """
    if not (
        len(later) and len(earlier) and set(spelled_as(later.classes, earlier.classes)) & set(earlier.classes)
    ):
        return np.full(len(later), -1)
    found, own, known = originals_of(later, earlier), image_digests(later), image_digests(earlier)
    for i, rows in lookalikes(later, earlier):
        if found[i] >= 0 and own[i] == known[found[i]]:
            continue
        named = [row for row in rows if plain_stem(earlier.names[row]) == plain_stem(later.names[i])]
        if named and (found[i] in named or (later.sizes[i] != earlier.sizes[named[0]]).any()):
            found[i] = named[0]
        elif len({known[row] for row in rows}) > 1:
            found[i] = -1
    return found


def _completed(new: Index, old: Index, knows_crowds: bool) -> Index:
    """Keep the old objects that the new labels cannot speak of, unless a new box has taken their place.

    Those are the classes that their folder lacks, and crowds, which most formats leave out.
    """
    unspoken = ~np.isin(old.classes, spelled_as(new.classes, old.classes))[old.labels]
    if not knows_crowds:
        unspoken |= old.crowd
    if not unspoken.any():
        return new
    new = turned(new)
    old = resized(turned(old.keep_boxes(unspoken)), new.sizes)
    return new.with_boxes_of(old.keep_boxes(~_coinciding(old, new)))


def _still_difficult(new: Index, old: Index) -> Index:
    """Most formats cannot mark a box as difficult, and unmarked it would be scored."""
    new = turned(new)
    difficult = resized(turned(old.keep_boxes(old.difficult)), new.sizes)
    return replace(new, difficult=_coinciding(new, difficult))


def _coinciding(index: Index, other: Index) -> NDArray[np.bool_]:
    """Return which boxes of `index` lie on one that the same image has in `other`."""
    overlaps = (iou(index.boxes[index.rows(i), None], other.boxes[other.rows(i)]) for i in range(len(index)))
    return np.concatenate([(each > ONE_OBJECT_IOU).any(axis=1) for each in overlaps])


def _replaced(index: Index, corrections: Index, of_digests: Sequence[str]) -> Index:
    """A tool may have resized an image, so it comes with its labels. Its place, its name and its id stay."""
    digests = image_digests(index)
    successors = {digest: len(index) + i for i, digest in enumerate(of_digests)}
    if successors.keys().isdisjoint(digests):
        return index
    both = join_indexes([index, corrections])
    chosen = both.select([successors.get(digest, i) for i, digest in enumerate(digests)])
    return replace(chosen, names=index.names, ids=index.ids, id_is_number=index.id_is_number)
