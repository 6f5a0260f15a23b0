"""Reading a dataset with every shape that it has, and saying which tasks those allow."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from detector.datasets.index import Dataset, join_skeletons
from detector.datasets.problems import Kind, Problem
from detector.datasets.tasks import allowed_tasks
from detector.errors import DataError
from detector.tasks import Keypoints, task_named
from detector.text import printable

_UNREAD = (Kind.UNREAD_SPLIT, Kind.UNREAD_LABELS)


def load_with_shapes(load: Callable[..., Dataset]) -> Dataset:
    """Call `load`, a bound `load_dataset`, for all shapes. If only they are at fault, give the boxes and a problem."""
    try:
        dataset = load(task="all")
        join_skeletons(dataset.splits.values())
    except DataError as error:
        boxes = load()
        faults = [Problem(Kind.UNREAD_SHAPES, "", str(error))]
    else:
        # A test split or a further file that fails is left out, where its boxes might have been read.
        if not (unread := [problem for problem in dataset.problems if problem.kind in _UNREAD]):
            return dataset
        boxes = load()
        known = {(problem.kind, problem.file) for problem in boxes.problems}
        faults = [
            each._replace(kind=Kind.UNREAD_SHAPES) for each in unread if (each.kind, each.file) not in known
        ]
        if not faults:
            return dataset
    return replace(boxes, problems=(*boxes.problems, *faults))


def tasks_as_json(dataset: Dataset) -> dict[str, Any]:
    """Return how many objects have the labels of each task that the dataset allows, and its skeleton."""
    indexes = dataset.splits.values()
    objects = {
        name: sum(int((task_named(name).labelled(index) & ~index.crowd).sum()) for index in indexes)
        for name in allowed_tasks(indexes)
    }
    skeleton = join_skeletons(indexes)
    return {"tasks": objects, "skeleton": skeleton and asdict(skeleton)}


def describe_tasks(dataset: Dataset) -> list[str]:
    """Return a line for each task that the labels allow, and for keypoints what is known of them."""
    objects = tasks_as_json(dataset)["tasks"]
    lines = ["Tasks that the labels allow:"] if objects else []
    for name, total in objects.items():
        task = task_named(name, join_skeletons(dataset.splits.values()))
        lines.append(f"  task={name}: {total:,} of {objects['boxes']:,} objects have {task.needs}")
        if isinstance(task, Keypoints):
            lines.append(f"    {task.skeleton}, with {len(task.skeleton.edges)} lines between them")
            lines.append(f"    {_about_flips(task)}")
    return [printable(line) for line in lines]


def _about_flips(task: Keypoints) -> str:
    names, flips = task.skeleton.names, task.skeleton.flips
    if flips is None:
        return f"Flips are off. {task.why_not_mirrored()}"
    pairs = [f"{names[a]} and {names[b]}" for a, b in enumerate(flips) if a < b]
    return f"A flip swaps {', '.join(pairs) or 'none of them'}."
