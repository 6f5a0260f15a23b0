"""Adding the labels of a split's other files to those of its main ones, where that is unambiguous."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from detector.datasets.discovery.draft import Draft, SplitReader
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.layout import Supplement
from detector.datasets.discovery.pairing import MissingImages
from detector.datasets.index import Index, join_indexes
from detector.datasets.problems import Kind, Problem
from detector.datasets.spelling import respellings
from detector.errors import DataError, some_of
from detector.polygons import Points

_ROUNDING = 1.5
"""Pixels by which two formats' copies of one box may differ."""


def merge(
    main: Draft, supplements: Sequence[Supplement], read: Callable[[SplitReader], Draft], split: str
) -> Draft:
    """Return the checked draft `main` with what its supplements add, and a problem for what they cannot.

    A supplement gives boxes to images that have none. It brings new images only if it may, and repeats no
    labelled one. If it contradicts one, or holds predictions, nothing of it is used, unless it holds
    the corrections of pre-labels. `read` returns a reader's checked draft.
    """
    merged = _Merged(main, split)
    for supplement in supplements:
        try:
            merged.offer(read(supplement.reader), supplement)
        except DataError as error:
            if supplement.is_peer:
                raise
            reason = str(error)
            if isinstance(error, MissingImages):
                reason = f"it labels images that are not in {some_of(f.path for f in supplement.reader.images.folders)}"
            files = supplement.reader.label_files()
            merged.problems += [Problem(Kind.UNREAD_LABELS, file, reason) for file in files]
            merged.watched += [*files, *(str(folder.path) for folder in supplement.reader.images.folders)]
    return merged.draft()


class _Merged:
    """A split's images, each with the draft that its labels come from."""

    def __init__(self, main: Draft, split: str) -> None:
        self.problems, self.watched = list(main.problems), list(main.watched)
        self._split = split
        self._drafts, self._kept = [main], [np.ones(len(main.index), np.bool_)]
        self._unlabelled = {main.index.files[i] for i in main.unlabelled}
        self._by_file: dict[str, tuple[int, int]] = {}
        self._by_stem: dict[str, tuple[int, int]] = {}
        for i, file in enumerate(main.index.files):
            self._by_file[file] = self._by_stem[stem(file)] = 0, i

    def offer(self, draft: Draft, supplement: Supplement) -> None:
        """Take what a supplement's draft may add, and name the rest."""
        self.watched += draft.watched
        index, files = draft.index, list(draft.index.files)
        fills, new, repeats, conflicts = self._compare(index, files, supplement.is_peer)
        reshaped = [i for i in repeats if self._has_other_shapes(index, i)]
        corrections = self._corrections(draft, files, conflicts + reshaped, supplement)
        if corrections:
            conflicts, repeats = [], sorted({*repeats} - {*reshaped})
        # Pre-labels give way to their corrections, and a second copy of all the labels leaves nothing to choose.
        gives_way = _is_predicted(draft) and not (supplement.is_peer and _is_predicted(self._drafts[0]))
        is_copy = not (fills or new or conflicts) and len(repeats) == self._labelled()
        if (
            supplement.is_peer
            and (shared := conflicts or repeats)
            and not (gives_way or is_copy or corrections)
        ):
            part, i = self._by_file[files[shared[0]]]
            raise DataError(
                f"There are several annotation files for {self._split}: {self._drafts[part].origins[i]} and "
                f"{draft.origins[shared[0]]} both label {files[shared[0]]}. "
                f"Choose one with {self._split}_ann=FILE, or give that file in place of the folder."
            )
        reason = ""
        if gives_way:
            reason = "it holds a model's predictions; to use them as labels, give that file itself"
        elif conflicts:
            part, i = self._by_file[files[conflicts[0]]]
            reason = f"{self._drafts[part].origins[i]} gives {files[conflicts[0]]} other boxes, and was read instead"
        if reason:
            self._list_unread(draft, [*fills, *new, *repeats, *conflicts], reason)
            for i in fills:
                # A person's "nothing here" beats a prediction.
                if not gives_way or files[i] in self._unlabelled:
                    detail = f"labelled in {draft.origins[i]}"
                    self.problems.append(Problem(Kind.FALSE_BACKGROUND, files[i], detail))
            return
        self._list_unread(draft, repeats, "it repeats boxes that were read from another file")
        taken = fills + [i for i in _backgrounds(draft) if files[i] in self._unlabelled]
        if supplement.may_add and not repeats:
            taken += [i for i, file in enumerate(files) if file not in self._by_file]
        else:
            self._list_unread(draft, new, f"it labels images that are not among those of {self._split}")
        if not (supplement.is_peer and draft.named_by_labels):  # That is just the next folder of its kind.
            origins = dict.fromkeys(draft.origins[i] for i in taken)
            self.problems += [Problem(Kind.MERGED_LABELS, origin) for origin in origins]
        for i in corrections:
            part, j = self._by_file[files[i]]
            detail = f"in place of {self._drafts[part].origins[j]}"
            self.problems.append(Problem(Kind.CORRECTED_IMAGE, draft.origins[i], detail))
        taken += corrections
        if taken or not len(index.boxes):
            self.problems += draft.problems
        else:
            self.problems += [each for each in draft.problems if each.kind is Kind.UNREADABLE_IMAGE]
        if taken:
            self._take(draft, files, taken)

    def draft(self) -> Draft:
        """Return the images that were taken, with the main draft's classes first."""
        drafts = list(zip(self._drafts, self._kept, strict=True))
        index = join_indexes([draft.index.select(kept) for draft, kept in drafts])
        origins = [draft.origins[i] for draft, kept in drafts for i in np.flatnonzero(kept)]
        merged = respellings(draft.index.classes for draft in self._drafts)
        self.problems += [Problem(Kind.MERGED_CLASS, origins[-1], each) for each in merged]
        unlabelled = [i for i, file in enumerate(index.files) if file in self._unlabelled]
        return replace(
            self._drafts[0],
            index=index,
            origins=origins,
            watched=self.watched,
            problems=self.problems,
            unlabelled=unlabelled,
        )

    def _corrections(
        self, draft: Draft, files: Sequence[str], conflicts: list[int], supplement: Supplement
    ) -> list[int]:
        """Return the images whose labels a supplement corrects, which it may do by deleting every box.

        Any labels correct predictions. So does the file that a labelling tool keeps beside an image, whatever else
        describes it, if it uses the same classes. File times cannot tell, since copying resets them.
        """
        main = self._drafts[0]
        if _is_predicted(draft):
            return []
        emptied = [i for i in _backgrounds(draft) if self._has_boxes(files[i])]
        changed = conflicts + emptied
        if _is_predicted(main):
            return changed
        are_beside = all(
            files[i].rpartition(os.sep)[0] == draft.origins[i].rpartition(os.sep)[0] for i in changed
        )
        if not (supplement.is_edited and are_beside):
            return []
        known = {name.casefold() for name in main.index.classes}
        return changed if not conflicts or known.intersection(map(str.casefold, draft.index.classes)) else []

    def _has_boxes(self, file: str) -> bool:
        if not (here := self._by_file.get(file)):
            return False
        rows = self._drafts[here[0]].index.rows(here[1])
        return bool(rows.start < rows.stop)

    def _has_other_shapes(self, index: Index, i: int) -> bool:
        """Tell whether an image that repeats the boxes of one that was taken has shapes which that lacks."""
        if not (here := self._by_file.get(index.files[i])):
            return False
        own, known = _shape_points(index, i), _shape_points(self._drafts[here[0]].index, here[1])
        return any(
            len(points)
            and not (points.shape == others.shape and np.allclose(points, others, rtol=0, atol=_ROUNDING))
            for points, others in zip(own, known, strict=True)
        )

    def _labelled(self) -> int:
        """Count the images with boxes that have been taken."""
        parts = zip(self._drafts, self._kept, strict=True)
        return sum(int(np.count_nonzero(np.diff(draft.index.offsets)[kept])) for draft, kept in parts)

    def _compare(
        self, index: Index, files: Sequence[str], is_peer: bool
    ) -> tuple[list[int], list[int], list[int], list[int]]:
        """Sort the labelled images by what the split has: no boxes, no such image, the same boxes, or others."""
        fills, new, repeats, conflicts = [], [], [], []
        for i in np.flatnonzero(np.diff(index.offsets)).tolist():
            if here := self._by_file.get(files[i]):
                if not self._has_boxes(files[i]):
                    fills.append(i)
                elif _same_boxes(index, i, self._drafts[here[0]].index, here[1]):
                    repeats.append(i)
                else:
                    conflicts.append(i)
                continue
            # A converted copy of the dataset has images of its own, under the same names.
            namesake = None if is_peer else self._by_stem.get(stem(files[i]))
            if namesake and _same_boxes(index, i, self._drafts[namesake[0]].index, namesake[1]):
                repeats.append(i)
            else:
                new.append(i)
        return fills, new, repeats, conflicts

    def _take(self, draft: Draft, files: Sequence[str], images: Sequence[int]) -> None:
        kept = np.zeros(len(files), np.bool_)
        self._drafts.append(draft)
        self._kept.append(kept)
        self._unlabelled.difference_update(files[i] for i in images)
        self._unlabelled.update(files[i] for i in set(images).intersection(draft.unlabelled))
        for i in images:
            if here := self._by_file.get(files[i]):
                self._kept[here[0]][here[1]] = False
            kept[i] = True
            self._by_file[files[i]] = self._by_stem[stem(files[i])] = len(self._drafts) - 1, i

    def _list_unread(self, draft: Draft, images: Sequence[int], reason: str) -> None:
        origins = dict.fromkeys(draft.origins[i] for i in sorted(images))
        self.problems += [Problem(Kind.UNREAD_LABELS, origin, reason) for origin in origins]


def _backgrounds(draft: Draft) -> list[int]:
    """Return the images that the labels state to hold nothing."""
    return sorted(set(np.flatnonzero(np.diff(draft.index.offsets) == 0).tolist()) - set(draft.unlabelled))


def _is_predicted(draft: Draft) -> bool:
    return any(problem.kind is Kind.PREDICTED_BOX for problem in draft.problems)


def _shape_points(index: Index, i: int) -> list[Points]:
    """Return the corners of an image's outlines, and its labelled keypoints, with x and y each sorted."""
    rows, none = index.rows(i), np.empty((0, 3))
    corners = none if index.outlines is None else index.outlines[rows].points
    keypoints = none if index.keypoints is None else index.keypoints[rows][index.keypoints[rows, :, 2] > 0]
    return [np.sort(points[:, :2], axis=0) for points in (corners, keypoints)]


def _same_boxes(first: Index, i: int, second: Index, j: int) -> bool:
    """Tell whether two images have the same classes and, in any order and up to rounding, the same boxes."""
    (boxes, labels), (others, other_labels) = first.targets(i), second.targets(j)
    names = sorted(first.classes[label].casefold() for label in labels)
    if names != sorted(second.classes[label].casefold() for label in other_labels):
        return False
    return bool(np.allclose(np.sort(boxes, axis=0), np.sort(others, axis=0), rtol=0, atol=_ROUNDING))
