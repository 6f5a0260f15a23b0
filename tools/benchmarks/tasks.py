"""The accuracy of rotated boxes, keypoints and masks on real datasets.

    python tools/benchmarks/tasks.py DATA [--tasks ...] [--seeds 0 1] [--jobs 2] [--output DIR] [key=value ...]

DATA holds the folders `rotated-cars`, `glue-tubes` and `car-parts`, and `weights/yolox_nano.pth`. Runs are made, scored
and found again as in `recipes.py`.
"""

import recipes
from recipes import Task

TASKS = {
    "rotated": Task("rotated-cars", "task=rotated input_size=416 max_epoch=10"),
    "keypoints": Task("glue-tubes", "task=keypoints input_size=256 max_epoch=30"),
    "masks": Task("car-parts", "task=masks input_size=256 max_epoch=10"),
    "masks-as-boxes": Task("car-parts", "input_size=256 max_epoch=10"),
}

if __name__ == "__main__":
    recipes.main(__doc__, TASKS, recipes.measure, "runs/tasks")
