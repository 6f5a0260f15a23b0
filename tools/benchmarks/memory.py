"""The memory of a training run and its workers over 2,000 steps, with multiscale, evaluations and checkpoints.

    python tools/benchmarks/memory.py [key=value ...]

Needs Linux.
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import harness
import psutil

from detector.datasets.synthetic import draw_shapes

STEPS, STEPS_PER_EPOCH, WINDOW = 2000, 100, 250
# A process's share of library code depends on what else is running.
WITHOUT_FILES = ("Pss_Anon:", "Pss_Shmem:")
SETTINGS = (
    f"-n yolox-tiny -b 4 width=0.0625 input_size=64 random_size=2,3 max_epoch={STEPS // STEPS_PER_EPOCH} "
    "eval_interval=2 enable_mixup=true data_num_workers=1 num_threads=1 seed=0"
)


def main(folder: Path) -> None:
    data = draw_shapes(folder / "shapes", train=4 * STEPS_PER_EPOCH, val=16, size=96)
    words = [*SETTINGS.split(), f"data_dir={data}", f"output_dir={folder}", "exp_name=run", *sys.argv[1:]]
    run = psutil.Popen([sys.executable, "-m", "detector", "train", *words], stderr=subprocess.DEVNULL)
    metrics, readings = folder / "run/metrics.jsonl", defaultdict(list)
    while run.poll() is None:
        time.sleep(0.5)
        if metrics.exists() and 0 < (step := 10 * metrics.read_text().count('"loss"')) < STEPS:
            readings[step // WINDOW].append(harness.tree_memory(run, WITHOUT_FILES) / 1e6)
    if run.returncode:
        sys.exit((folder / "run/train_log.txt").read_text())
    print(f"{harness.machine()}\n\n| Steps | Median MB |\n|---|---|")
    for window, megabytes in readings.items():
        print(f"| {window * WINDOW:,}–{(window + 1) * WINDOW:,} | {median(megabytes):,.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
