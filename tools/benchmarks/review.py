"""How many planted label errors does `detector review` put at the top of its list?

    python tools/benchmarks/review.py ROAD_SIGNS WEIGHTS [--seeds 1 2 3] [--output DIR]

Nano is fine-tuned once, on labels with errors of all kinds, which are then looked for in its own training split. In the
validation split, each kind is planted alone, in 5% of the boxes. With N errors planted, the figure is the share of them
among the first N findings. The dataset's own errors count against it.
Finished steps are found again in the output folder.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np

from detector.boxes import iou
from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.write import write_dataset
from detector.text import table

KINDS = ("class", "missing", "spurious", "repeated", "loose")
SHARE = 0.05
IN_TRAINING = dict.fromkeys(KINDS, 0.02) | {"class": SHARE}
TRAINING = ("batch_size=8", "input_size=160", "max_epoch=5", "eval_interval=5", "seed=0", "report=false")


class Planted(NamedTuple):
    kind: str
    file: str
    box: np.ndarray


def plant(index: Index, shares: dict[str, float], seed: int) -> tuple[Index, list[Planted]]:
    """Spoil these shares of the boxes, each in one way."""
    random, total = np.random.default_rng(seed), len(index.boxes)
    kinds = [kind for kind, share in shares.items() for _ in range(round(share * total))]
    kind_of = dict(zip(random.permutation(total).tolist(), kinds, strict=False))
    records, planted = [], []
    for image, file in enumerate(index.files):
        size, objects = index.sizes[image, ::-1], []
        for row in range(total)[index.rows(image)]:
            box, label, kind = index.boxes[row], index.labels[row], kind_of.get(row)
            if kind in (None, "spurious", "repeated"):
                objects.append((box, label))
            if kind == "class":
                label = (label + random.integers(1, len(index.classes))) % len(index.classes)
            elif kind == "spurious":
                box, label = elsewhere(index, image, random), random.integers(len(index.classes))
            elif kind == "repeated":
                box = moved(box, size, 0.75, 0.95, random)
            elif kind == "loose":
                box = moved(box, size, 0.3, 0.6, random)
            if kind not in (None, "missing"):
                objects.append((box, label))
            if kind:
                planted.append(Planted(kind, Path(file).name, box))
        boxes, labels = zip(*objects, strict=True) if objects else ((), ())
        records.append(Record(file, tuple(size[::-1]), boxes, labels))
    return Index.from_records(index.classes, records), planted


def moved(
    box: np.ndarray, size: np.ndarray, least: float, most: float, random: np.random.Generator
) -> np.ndarray:
    """Shift each side at random, until the IoU with the true box is within these limits."""
    while True:
        shifts = random.normal(0, 1 - least, 4) / 2 * np.tile(box[2:] - box[:2], 2)
        other = (box + shifts).clip(0, np.tile(size, 2))
        if (other[2:] > other[:2] + 1).all() and least <= iou(box, other) <= most:
            return other


def elsewhere(index: Index, image: int, random: np.random.Generator) -> np.ndarray:
    """Return a box of a size that the dataset has, away from the image's objects."""
    while True:
        like = random.choice(index.boxes)
        extent = np.minimum(like[2:] - like[:2], index.sizes[image, ::-1])
        corner = random.uniform(0, index.sizes[image, ::-1] - extent)
        box = np.hstack([corner, corner + extent])
        if iou(box, index.boxes[index.rows(image)]).max() < 0.1:
            return box


def written(folder: Path, **splits: Index) -> Path:
    if not folder.exists():
        classes = next(iter(splits.values())).classes
        write_dataset(Dataset("COCO", folder, classes, splits), folder, "coco", copy_images=True)
    return folder


def findings(run: Path, data: Path, split: str) -> list[dict]:
    if not (listed := data.with_suffix(".json")).exists():
        harness.detector("review", "-c", run, f"data_dir={data}", "--split", split, "--json", listed)
    return json.loads(listed.read_text())


def found(planted: list[Planted], top: list[dict]) -> float:
    """Return the share of the errors that one of these findings points at, with the right kind."""

    def shows(finding: dict, error: Planted) -> bool:
        x, y, width, height = finding["bbox"]
        is_there = iou(np.array([x, y, x + width, y + height]), error.box) >= 0.5
        return is_there and Path(finding["file"]).name == error.file and finding["kind"] == error.kind

    return float(np.mean([any(shows(finding, error) for finding in top) for error in planted]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("road_signs", type=Path)
    parser.add_argument("weights", type=Path, help="nano's COCO weights")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3], help="of the validation errors")
    parser.add_argument("--output", type=Path, default=Path("runs/review"))
    args = parser.parse_args()
    root, clean = args.output.resolve(), load_dataset(args.road_signs).splits

    train, in_training = plant(clean["train"], IN_TRAINING, seed=0)
    data, run = written(root / "data", train=train, val=clean["val"]), root / "nano"
    if not (run / "best_ckpt.pth").exists():
        model = "-n", "yolox-nano", "-c", args.weights
        harness.detector(
            "train", *model, f"data_dir={data}", *TRAINING, f"output_dir={root}", "-expn", run.name
        )

    rows = [["Found", "Planted", *(f"val, seed {seed}" for seed in args.seeds), "Planted", "train"]]
    top = findings(run, data, "train")[: len(in_training)]
    for kind in KINDS:
        shares = []
        for seed in args.seeds:
            val, planted = plant(clean["val"], {kind: SHARE}, seed)
            listed = findings(run, written(root / f"{kind}_{seed}", val=val), "val")
            shares.append(f"{found(planted, listed[: len(planted)]):.0%}")
        seen = [error for error in in_training if error.kind == kind]
        rows.append(
            [
                kind,
                str(round(SHARE * len(clean["val"].boxes))),
                *shares,
                str(len(seen)),
                f"{found(seen, top):.0%}",
            ]
        )
    print(table(rows))


if __name__ == "__main__":
    main()
