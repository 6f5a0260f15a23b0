"""What was repaired, left out or found suspicious while a dataset was read."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """Each value says what was found and, after the colon, what came of it."""

    CLIPPED_BOX = "boxes partly outside their image: clipped for training"
    EMPTY_BOX = "boxes with no width or height: dropped"
    SWAPPED_BOX = "boxes whose corners are swapped: put in order"
    NON_FINITE_BOX = "boxes that are not finite: dropped"
    OUTSIDE_BOX = "boxes wholly outside their image: dropped"
    ORPHAN_BOX = "boxes of an image that the file does not list: dropped"
    BOX_FROM_POLYGON = (
        "polygons, masks, ellipses and rotated boxes: given their upright box; "
        "task=masks or task=rotated learns them"
    )
    BAD_OUTLINE = (
        "polygons and masks that are malformed, not finite or without area: dropped, their boxes kept"
    )
    BAD_KEYPOINT = "keypoints that are not finite: taken as not labelled"
    NOT_A_BOX = "annotations that outline no object (lines, points, tags): skipped"
    BOX_FROM_POINTS = (
        "skeletons that are in no group with a box: objects of their own, boxed around their points"
    )
    STRAY_POINT = "keypoints that belong to no one box: left out; put each in a group with its box"
    UNNAMED_BOX = "boxes without a class: dropped"
    DUPLICATE_BOX = "boxes that repeat another exactly: kept"
    SUSPECT_BOXES = "boxes that look like corners, not x, y, width, height: kept"
    ASSUMED_CORNER = "tables whose x, y could be a corner or the centre: read as the top left corner"
    ASSUMED_COLUMNS = "tables that do not say what their numbers mean: read as their boxes show"
    POSE_ROWS = "YOLO labels that look like a box and keypoints, not a polygon: read as such"
    IGNORED_BOX = "boxes marked to be ignored: neither trained on nor scored"
    CVAT_MASK = "masks from CVAT, which marks each as a crowd: taken for single objects"
    MASK_CROWD = (
        "masks marked as crowds, as CVAT does even for one object: not trained on unless train_on_crowds=true"
    )
    PREDICTED_BOX = "predictions that nobody has reviewed: used as labels"
    OTHER_ANNOTATION = "further annotations of an image that has one: not read"
    CORRECTED_IMAGE = "images whose labels were corrected in another file: read from that one"
    UNUSED_FIELD = "kinds of label besides the box and its class: not used"

    UNREADABLE_IMAGE = "images missing or unreadable: left out with their boxes"
    RENAMED_IMAGE = "images found under another folder, extension or letter case: used"
    EMBEDDED_IMAGE = "images that are only inside their label file: copied to the cache folder and used"
    UNUSED_PIXELS = "images with further bands, pages or frames: used without them"
    RESIZED_IMAGE = "images resized after labelling: their boxes scaled with them"
    WRONG_SIZE = "images whose stated size is wrong: used at their real size, boxes as written"
    UNTURNED_IMAGE = "images labelled before their EXIF rotation: used as stored"
    TURNED_IMAGE = "images with the stored size stated, but boxes for their EXIF rotation: turned"
    UNLABELLED_IMAGE = (
        "images with no label file or entry: left out; to use one as background, give it an empty one"
    )
    UNLISTED_IMAGE = "labelled images that are in no split's list: left out"
    UNREVIEWED_IMAGE = "images that were skipped or not yet labelled: left out"
    FALSE_BACKGROUND = "images whose labels are in a file that was not read: left out"
    DUPLICATE_IMAGE = "images that repeat another of their split: kept"
    LEAKED_IMAGE = "validation images that are in the training split too: new runs do not train on them"

    MERGED_CLASS = "classes that share a name with another: merged"
    PARENT_CLASS = "unused parent categories: not taken as classes"
    NOT_A_CLASS = "labels of tags, lines, points and skeletons: not taken as classes"
    CLASS_FIELD = "columns and attributes that hold the class: read as such"
    UNNAMED_CLASSES = "classes without a file of names: named by number"
    ONE_CLASS = "label files that name no class: their boxes are called 'object'"
    MERGED_LABELS = "further label files, of any format: read too"
    UNREAD_LABELS = "files that look like labels: not read"
    UNREAD_SHAPES = (
        "faults in rotated boxes, keypoints or masks: only boxes are read, and other tasks may refuse"
    )
    UNREAD_SPLIT = "splits that cannot be read: left out"


class Problem(NamedTuple):
    """A finding: its kind, the file and split that it is in, and how many boxes or images it concerns."""

    kind: Kind
    file: str
    detail: str = ""
    times: int = 1
    split: str = ""
