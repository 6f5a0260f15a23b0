"""How an experiment's settings and a model's options correspond, for checkpoints and exports alike."""

from pathlib import Path

from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.errors import CheckpointError
from detector.exp import Exp
from detector.exp.derived import fill
from detector.standalone import Flip

OPTION_OF_SETTING = {
    "test_size": "size",
    "nmsthre": "nms",
    "multi_label": "multi_label",
    "box_voting": "box_voting",
    "antialias": "antialias",
    "test_tile": "tile",
    "pixel_range": "pixel_range",
}
SETTING_OF_FLIP: dict[Flip, str] = {"horizontal": "flip_prob", "vertical": "vflip_prob"}


def set_num_classes(exp: Exp, path: Path, count: int) -> None:
    """Give the experiment the model's number of classes, or refuse another."""
    if exp.num_classes not in (None, count):
        raise CheckpointError(f"{path} has {count} classes, but num_classes is {exp.num_classes}.")
    fill(exp, num_classes=count)


def default_names(count: int) -> tuple[str, ...]:
    """Return names for a model that states none: COCO's if there are 80, or else numbers."""
    return COCO_CLASSES if count == len(COCO_CLASSES) else tuple(map(str, range(count)))
