"""The labelling loop on Roboflow's Aquarium: does selection beat chance, and do confident pre-labels help?

    python tools/benchmarks/labelling.py AQUARIUM WEIGHTS [--seeds 0 1] [--output DIR]

A first model learns six of the seven classes from a quarter of the training photos. Each arm continues it for about
the same number of steps, and is scored at its last epoch on the dataset's own validation split. Finished steps are
found again in the output folder, so the benchmark can be stopped and continued.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from detector.text import table

OLD_CLASSES = "classes=fish,jellyfish,penguin,puffin,starfish,stingray"
SIZE, IMAGES_SEEN, BUDGET = 224, 1344, 56


def detector(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "detector", *map(str, words)], check=True, capture_output=True)


def labelled(folder: Path, photos: Iterable[Path], aquarium: Path, validation: bool = False) -> Path:
    """Copy these training photos with their true labels, as if someone had just labelled them."""
    for part in ("images", "labels"):
        (folder / "train" / part).mkdir(parents=True, exist_ok=True)
    for photo in photos:
        shutil.copy(aquarium / "train/images" / photo.name, folder / "train/images")
        shutil.copy(aquarium / "train/labels" / f"{photo.stem}.txt", folder / "train/labels")
    if validation:
        shutil.copytree(aquarium / "valid", folder / "valid", dirs_exist_ok=True)
    names = next(
        line for line in (aquarium / "data.yaml").read_text().splitlines() if line.startswith("names")
    )
    (folder / "data.yaml").write_text(f"train: train/images\n{'val: valid/images' * validation}\n{names}\n")
    return folder


def train(root: Path, name: str, images: int, seed: int, *words: object) -> float:
    """Train for about `IMAGES_SEEN` images, and return the last weights' AP on the validation split."""
    if not (scores := root / f"{name}.json").exists():
        length = f"max_epoch={round(IMAGES_SEEN / images)}", "eval_interval=999", "report=false"
        detector("train", *words, *length, f"seed={seed}", f"output_dir={root}", "-expn", name, "--resume")
        on_validation = f"data_dir={root / 'quarter'}", "extra_data=none", "report=false"
        detector("eval", "-c", root / name / "latest_ckpt.pth", *on_validation, "--json", scores)
    return json.loads(scores.read_text())["stats"][0]


def measure(aquarium: Path, weights: Path, root: Path, seed: int, arms: list[str]) -> dict[str, float]:
    photos = sorted((aquarium / "train/images").iterdir())
    random.Random(seed).shuffle(photos)
    first, pool = photos[: len(photos) // 4], photos[len(photos) // 4 :]
    quarter, unlabelled = labelled(root / "quarter", first, aquarium, validation=True), root / "pool"
    unlabelled.mkdir(exist_ok=True)
    for photo in pool:
        shutil.copy(photo, unlabelled)

    start = "-n", "yolox-nano", "-c", weights, f"data_dir={quarter}", f"input_size={SIZE}"
    found = {"first model": train(root, "first", len(first), seed, *start, OLD_CLASSES)}
    model = "-c", root / "first/best_ckpt.pth"

    def prelabel(name: str, *words: object) -> Path:
        if not (root / name).exists():
            detector("predict", *model, unlabelled, "--dataset", root / name, "--to", "yolo", *words)
        return root / name

    def continued(name: str, extra: Path | None, added: int) -> float:
        data = [f"extra_data={extra}"] if extra else []
        return train(root, name, len(first) + added, seed, *model, *data, OLD_CLASSES)

    if "select" in arms:
        selected = [*prelabel("selection", "--select", BUDGET).rglob("*.jpg")]
        for name, chosen in (("random", pool[:BUDGET]), ("selected", selected)):
            folder = labelled(root / f"{name}_photos", chosen, aquarium)
            found[f"+ {BUDGET} {name} photos"] = continued(name, folder, BUDGET)
    if "prelabel" in arms:
        found["+ nothing"] = continued("nothing", None, 0)
        found["+ pre-labels above 0.5"] = continued(
            "prelabelled", prelabel("confident", "--conf", 0.5), len(pool)
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("aquarium", type=Path)
    parser.add_argument("weights", type=Path, help="nano's COCO weights")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--arms", nargs="*", choices=["select", "prelabel"], default=["select", "prelabel"])
    parser.add_argument("--output", type=Path, default=Path("runs/labelling"))
    args = parser.parse_args()
    runs = [
        measure(args.aquarium, args.weights, args.output.resolve() / f"seed_{s}", s, args.arms)
        for s in args.seeds
    ]
    rows = ([arm, *(f"{run[arm]:.3f}" for run in runs)] for arm in runs[0])
    print(table([["AP", *(f"seed {seed}" for seed in args.seeds)], *rows]))


if __name__ == "__main__":
    main()
