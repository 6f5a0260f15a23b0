"""Which tasks a dataset's labels allow, and giving a dataset its task."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from detector.datasets.index import Dataset, Index, join_skeletons
from detector.errors import DataError
from detector.tasks import BOXES, Task, TaskName, task_named


def allowed_tasks(indexes: Iterable[Index]) -> list[TaskName]:
    """Return the tasks that some object of these indexes has the labels for. They must hold all their shapes."""
    indexes = [*indexes]
    return [
        name for name in get_args(TaskName) if any(_teaches(index, task_named(name)) for index in indexes)
    ]


def task_of(name: str, datasets: Iterable[Dataset]) -> Task:
    """Return the task of this name, with the skeleton of these datasets."""
    return task_named(
        name, join_skeletons(index for dataset in datasets for index in dataset.splits.values())
    )


def with_task(dataset: Dataset, task: Task) -> Dataset:
    """Return the dataset with the shapes of this task in every split. Raises `DataError` for another skeleton."""
    splits = {split: index.for_task(task) for split, index in dataset.splits.items()}
    return replace(dataset, splits=splits)


def require_labels(dataset: Dataset, task: Task) -> None:
    """Refuse a split whose objects all lack what the task needs, and such a folder too if boxes would mislead it."""
    if task == BOXES:
        return
    for folder in (dataset, *(() if task.boxes_suffice else dataset.parts)):
        for split, index in folder.splits.items():
            if not index.crowd.all() and not _teaches(index, task):
                raise DataError(
                    f"task={task.name} needs {task.needs}, but the {split} split of {folder.root} has none. "
                    "Label some, or give task=boxes. `detector check` says which tasks the labels allow. "
                    "A get_data of your own must pass task=self.task to load_dataset, or give each Record its shapes."
                )


def _teaches(index: Index, task: Task) -> bool:
    return bool((task.labelled(index) & ~index.crowd).any())
