"""What was repaired, left out or found suspicious while a dataset was read."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """Each value says what was found and, after the colon, what came of it."""

    CLIPPED_BOX = "boxes partly outside their image: clipped for training"
    EMPTY_BOX = "boxes with no width or height: dropped"
    NON_FINITE_BOX = "boxes that are not finite: dropped"
    OUTSIDE_BOX = "boxes wholly outside their image: dropped"
    ORPHAN_BOX = "boxes of an image that the file does not list: dropped"
    BOX_FROM_POLYGON = "annotations without a box: given their polygon's"
    NOT_A_BOX = "annotations that outline no object (lines, points, tags): skipped"
    UNNAMED_BOX = "boxes without a class: dropped"
    DUPLICATE_BOX = "boxes that repeat another exactly: kept"
    SUSPECT_BOXES = "boxes that look like corners, not x, y, width, height: kept"

    UNREADABLE_IMAGE = "images missing or unreadable: left out with their boxes"
    RENAMED_IMAGE = "images found under another folder, extension or letter case: used"
    WRONG_SIZE = "images whose stated size is wrong: used at their real size, boxes as written"
    UNTURNED_IMAGE = "images labelled before their EXIF rotation: used as stored"
    DUPLICATE_IMAGE = "images that repeat another of their split: kept"
    LEAKED_IMAGE = "validation images that are also trained on: which flatters AP"

    MERGED_CLASS = "classes that share a name with another: merged"
    PARENT_CLASS = "unused parent categories: not taken as classes"
    UNNAMED_CLASSES = "classes without a file of names: named by number"
    UNREAD_LABELS = "label files that belong to no split: not read"
    UNREAD_SPLIT = "splits that cannot be read: left out"


class Problem(NamedTuple):
    """A finding: its kind, the file and split that it is in, and how many boxes or images it concerns."""

    kind: Kind
    file: str
    detail: str = ""
    times: int = 1
    split: str = ""
