"""What differs between detecting boxes, rotated boxes, keypoints and masks.

A task is a package: its `Task`, in NumPy, and its `branch`, in torch, which is imported only to build a network.
"""

from detector.tasks.base import BOXES as BOXES
from detector.tasks.base import Task as Task
from detector.tasks.base import TaskName as TaskName
from detector.tasks.keypoints import Keypoints as Keypoints
from detector.tasks.keypoints.skeleton import Skeleton
from detector.tasks.masks import Masks
from detector.tasks.masks.mask import Mask
from detector.tasks.rotated import Rotated

__all__ = ["Mask", "Skeleton"]


def task_named(name: str, skeleton: Skeleton | None = None) -> Task:
    """Return the task of this name. Only keypoints have a `skeleton`."""
    tasks = BOXES, Rotated(), Keypoints(skeleton or Skeleton(())), Masks()
    return next(task for task in tasks if task.name == name)
