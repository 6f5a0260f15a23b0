"""Count the operators of a default training step of s on a GPU, and the times that the host waits for it.

    python tools/benchmarks/operators.py SIMULATOR [setting=value ...]

SIMULATOR is a script that runs `SIMULATOR --counts FILE detector ...` on a simulated GPU. It leaves in FILE, as JSON,
how often each of the `operators` did work, and the `syncs` by source line. It is not part of this project.
Two runs differ only in their number of steps, so their difference is what those steps cost.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from detector.datasets.synthetic import draw_shapes

BATCH, SHORT, LONG = 2, 2, 4
SETTINGS = (
    f"input_size=64 multiscale_range=0 batch_size={BATCH} max_epoch=1 no_aug_epochs=0 seed=0 report=false"
)


def count(simulator: Path, steps: int, settings: list[str]) -> dict[str, Counter[str]]:
    with tempfile.TemporaryDirectory() as folder:
        data = draw_shapes(Path(folder, "shapes"), train=BATCH * steps, val=1, size=64, seed=0)
        counts = Path(folder, "counts.json")
        train = ["train", "-n", "yolox-s", f"data_dir={data}", f"output_dir={folder}", *SETTINGS.split()]
        command = [sys.executable, simulator, "--counts", counts, "detector", *train, *settings]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {table: Counter(rows) for table, rows in json.loads(counts.read_text()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("simulator", type=Path)
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    short, long = (count(args.simulator, steps, args.settings) for steps in (SHORT, LONG))
    if not any(name.startswith("_fused") for name in long["operators"] - short["operators"]):
        sys.exit("No fused optimiser ran, so these were not whole steps.")
    for table, title in (("operators", "Operators"), ("syncs", "Waits"), ("slow", "Unfused tensors")):
        extra = long[table] - short[table]
        print(f"{title} in a step: {extra.total() / (LONG - SHORT):,.0f}")
        for name, times in extra.most_common(20):
            print(f"  {times / (LONG - SHORT):6.1f}  {name}")


if __name__ == "__main__":
    main()
