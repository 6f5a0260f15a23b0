"""What `foundation` and unlabelled photos gain where labels are few.

    python tools/benchmarks/few_labels.py DATA [--tasks ...] [--seeds 0 1] [--jobs 2] [--output DIR] [key=value ...]

DATA holds the folder `aquarium` and `weights/yolox_nano.pth`. Runs are made, scored and found again as in `recipes.py`.
The quarter is every fourth training photo, with the whole validation split. Its other photos serve as the unlabelled
ones, and the same seed's `quarter-foundation` as their teacher.
"""

import argparse
import shlex
import shutil
from pathlib import Path

import recipes
from filelock import FileLock
from recipes import Task

QUARTER, TEACHER = "quarter", "quarter-foundation"
FOUNDATION = "foundation=facebook/dinov2-small"

TASKS = {
    "plain": Task("aquarium", "input_size=224 max_epoch=6"),
    "foundation": Task("aquarium", f"input_size=224 max_epoch=6 {FOUNDATION}"),
    "quarter-plain": Task(QUARTER, "input_size=224 max_epoch=24"),
    TEACHER: Task(QUARTER, f"input_size=224 max_epoch=24 {FOUNDATION}"),
    "quarter-unlabelled": Task(QUARTER, "input_size=224 max_epoch=50 unlabelled={rest} teacher={teacher}"),
    "plain-30": Task("aquarium", "input_size=224 max_epoch=30"),
}


def measure(name: str, task: Task, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """Make what the task needs, and then measure it. The locks let jobs wait for what another is making."""
    if "{teacher}" in task.settings:
        measure(TEACHER, TASKS[TEACHER], seed, args)
    if task.data == QUARTER:
        quarter, rest = split_photos(args.data / "aquarium", args.output.resolve() / "data")
        teacher = recipes.folder_of(TEACHER, seed, args) / "run/best_ckpt.pth"
        settings = task.settings.format(rest=shlex.quote(str(rest)), teacher=shlex.quote(str(teacher)))
        task = task._replace(data=str(quarter), settings=settings)
    with FileLock(f"{recipes.folder_of(name, seed, args)}.lock"):
        return recipes.measure(name, task, seed, args)


def split_photos(source: Path, folder: Path) -> tuple[Path, Path]:
    """Copy a dataset with only every fourth training photo, and the other photos without labels. Return both."""
    quarter, rest = folder / QUARTER, folder / "unlabelled"
    with FileLock(f"{folder}.lock"):
        if not (quarter / "data.yaml").exists():
            for part in (quarter / "train/images", quarter / "train/labels", rest):
                part.mkdir(parents=True, exist_ok=True)
            for number, photo in enumerate(sorted(source.glob("train/images/*"))):
                if number % 4:
                    shutil.copyfile(photo, rest / photo.name)
                    continue
                for file in (f"train/images/{photo.name}", f"train/labels/{photo.stem}.txt"):
                    shutil.copyfile(source / file, quarter / file)
            shutil.copytree(source / "valid", quarter / "valid", dirs_exist_ok=True)
            # Last, so that it marks a whole copy.
            shutil.copyfile(source / "data.yaml", quarter / "data.yaml")
    return quarter, rest


if __name__ == "__main__":
    recipes.main(__doc__, TASKS, measure, "runs/few_labels")
