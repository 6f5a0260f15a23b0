"""A run's task: which it is, what it asks of the data, and its branch in the network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from detector.checkpoint import Checkpoint
from detector.datasets import Dataset
from detector.datasets.tasks import require_labels, task_of, with_task
from detector.errors import CheckpointError, SettingError
from detector.exp.derived import derive
from detector.exp.experiment import Exp
from detector.exp.settings import is_given
from detector.models import YOLOX, DetectionModel, YOLOXHead
from detector.models.adapter import FoundationYOLOX
from detector.tasks import BOXES, Keypoints, Skeleton, Task

FLIPS = ("flip_prob", "vflip_prob", "mixup_flip_prob")
"""The settings that mirror an image."""
_OF_KEYPOINTS = {"flip_idx", "keypoint_sigmas"}


def task_to_train(exp: Exp, sources: Sequence[Dataset], weights: Checkpoint | None) -> Task:
    """Return the task of a run on this data. Starting weights with keypoints keep their skeleton, or are refused."""
    task = task_of(exp.task, sources)
    for dataset in sources:
        require_labels(dataset, task)
    if task.skeleton and weights and (earlier := weights.task.skeleton):
        check_same_points(weights.path, earlier, task.skeleton)
        task = Keypoints(Skeleton.join([earlier, task.skeleton]))
    task = with_settings(task, exp)
    if task.skeleton is None:  # Or they would reach a later run with other points.
        derive(exp, **dict.fromkeys(_OF_KEYPOINTS & exp._carried, ()))
    if isinstance(task, Keypoints) and not task.can_mirror and (asked := [*_flips_asked_for(exp)]):
        raise SettingError(f"{asked[0]} is {getattr(exp, asked[0]):g}. {task.why_not_mirrored()}")
    return task


def to_score(sources: dict[str, Dataset], exp: Exp, task: Task, model: object) -> dict[str, Dataset]:
    """Return the datasets with the labels to score a model of this task by: its own, or boxes if `exp` says so."""
    task = BOXES if exp.task == BOXES.name else with_settings(task, exp)

    def scored(dataset: Dataset) -> Dataset:
        require_labels(dataset, task)
        if not (task.skeleton and (labelled := task_of(task.name, [dataset]).skeleton)):
            return with_task(dataset, task)
        check_same_points(model, task.skeleton, labelled)
        # The points keep the labels' order, which is that of a results file, and take the model's sigmas.
        sigmas = tuple(task.skeleton.sigmas[place] for place in labelled.places_in(task.skeleton.names))
        return with_task(dataset, Keypoints(replace(labelled, sigmas=sigmas)))

    return {name: scored(dataset) for name, dataset in sources.items()}


def with_settings(task: Task, exp: Exp) -> Task:
    """Return the task with the settings that bear on it."""
    if isinstance(task, Keypoints):
        return replace(task, own_skeleton=task.skeleton.with_settings(exp.flip_idx, exp.keypoint_sigmas))
    for name in _OF_KEYPOINTS - exp._carried:
        if is_given(exp, name) and getattr(exp, name):
            raise SettingError(f"{name} is for task=keypoints, but the task is {task.name}.")
    return task


def check_same_points(model: object, own: Skeleton, labelled: Skeleton) -> None:
    """Refuse labels whose keypoints are not the model's, in some order."""
    if len(own) != len(labelled) or (
        own.is_named and labelled.is_named and {*own.names} != {*labelled.names}
    ):
        raise CheckpointError(
            f"{model} finds {own}, but the data's skeleton has {labelled}. Give it data with its own points. "
            "To learn others, start from a box checkpoint, such as `pretrained`."
        )


def add_branch(model: DetectionModel, task: Task) -> None:
    """Give the network the layers that predict this task's shapes."""
    if task == BOXES:
        return
    is_ours = (
        type(model).forward in (YOLOX.forward, FoundationYOLOX.forward) and type(model).decode is YOLOX.decode
    )
    if not (is_ours and isinstance(model.head, YOLOXHead)):
        raise SettingError(
            f"task={task.name} needs detector's own YOLOX with a YOLOXHead, around any backbone and neck, but "
            "get_model builds another network. Give task=boxes, or start from a preset."
        )
    model.add_module("shapes", task.branch(model.head))


def _flips_asked_for(exp: Exp) -> Iterator[str]:
    return (name for name in FLIPS if is_given(exp, name) and getattr(exp, name))
