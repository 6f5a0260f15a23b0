"""A whole fine-tuning with the defaults, beside the same command in the previous release, which git provides."""

import json
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness

ROOT, PREVIOUS = harness.HERE.parents[1], "0d61f1e"
TRAIN = "train -n yolox-nano -b 8 input_size=224 max_epoch=30 seed=0 num_threads=1 exp_name=run"


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    subprocess.run(
        ["git", "clone", "--quiet", "--no-checkout", ROOT, previous := folder / "code"], check=True
    )
    subprocess.run(["git", "checkout", "--quiet", PREVIOUS], cwd=previous, check=True)

    def train(code: Path) -> tuple[float, float]:
        output = folder / f"runs-{code.name}"
        words = "-c", data / "weights/yolox_nano.pth", f"data_dir={data / 'aquarium'}", f"output_dir={output}"
        seconds = harness.detector(*TRAIN.split(), *words, code=code).seconds
        return seconds, json.loads((output / "run/metrics.jsonl").read_text().splitlines()[-1])["ap"]

    with ThreadPoolExecutor(2) as pool:
        (before, ap_before), (now, ap) = pool.map(train, [previous, ROOT])
    yield (
        "Fine-tuning nano on Aquarium at 224 for 30 epochs",
        f"Release 0.1.0: {before:.0f} s to AP {ap_before:.3f}",
        f"{now:.0f} s to AP {ap:.3f}",
        f"{now / before:.2f}",
    )
