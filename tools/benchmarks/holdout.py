"""Is the hold-out's AP that of new clips? And how do the time and memory of grouping grow?

    python tools/benchmarks/holdout.py drawn WEIGHTS
    python tools/benchmarks/holdout.py football WEIGHTS --data FOOTBALL
    python tools/benchmarks/holdout.py scale

A quarter of the clips are set aside, and then a tenth of the other frames, singly, as a split by file would. The rest
is one folder without splits, on which nano is fine-tuned. Its last weights are scored on all three.
"""

import argparse
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

import detector
from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.analysis.groups import group_thumbnails, independent_parts
from detector.datasets.images.thumbnails import SIDE
from detector.datasets.synthetic import draw_shapes
from detector.datasets.write import write_dataset
from detector.exp import Exp, get_exp
from detector.text import table

SETTINGS = {
    "drawn": {"input_size": 96, "max_epoch": 8},
    "football": {"input_size": (288, 512), "max_epoch": 4, "classes": "player"},
}


def drawn_clips(folder: Path, clips: int = 56, frames: int = 10) -> Index:
    """Pan over drawn scenes, by a pixel a frame. The names do not say that these are videos."""
    scenes = load_dataset(draw_shapes(folder, train=clips, val=0, size=96)).splits["train"]
    records, random = [], np.random.default_rng(0)
    for clip in range(clips):
        scene, (down, across) = cv2.imread(scenes.files[clip]), random.uniform(-1, 1, 2)
        for frame in range(frames):
            x, y = (frame - frames / 2) * across, (frame - frames / 2) * down
            move, path = np.array([[1, 0, x], [0, 1, y]]), folder / f"{clip}_{frame}.jpg"
            cv2.imwrite(
                str(path), cv2.warpAffine(scene, move, scene.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
            )
            rows = scenes.rows(clip)
            records.append(
                Record(
                    path, scene.shape[:2], scenes.boxes[rows] + np.array([x, y, x, y]), scenes.labels[rows]
                )
            )
    return Index.from_records(scenes.classes, records)


def accuracy(index: Index, weights: Path, root: Path, settings: dict[str, object]) -> Iterator[list[str]]:
    frames = (Path(file).name.partition("_png.rf.")[0] for file in index.files)
    clips = np.unique([frame.rpartition("_")[0] for frame in frames], return_inverse=True)[1]
    aside = clips % 4 == 3
    single = ~aside & (np.random.default_rng(0).random(len(index)) < 0.1)
    for name, chosen in {"pool": ~aside & ~single, "aside": aside, "single": single}.items():
        dataset = Dataset("", root, index.classes, {"all": index.select(chosen)})
        write_dataset(dataset, root / name, "coco", copy_images=True)
    exp = get_exp(name="yolox-nano").update(
        data_dir=root / "pool", output_dir=root, exp_name="run", **settings
    )
    exp.update(
        val_fraction=0.25, seed=0, eval_interval=999, train_on_crops=False, report=False, data_num_workers=0
    )
    model = detector.train(exp, weights) / "latest_ckpt.pth"
    for title, name, split in [
        ("The hold-out", "pool", "val"),
        ("Clips set aside", "aside", "all"),
        ("Single frames of the pool's clips", "single", "all"),
    ]:
        scored = load_dataset(root / name, splits=[split], val_fraction=0.25).splits[split]
        exp = Exp().update(data_dir=root / name, bootstrap=1000, data_num_workers=0)
        [scores] = detector.evaluate(exp, model, split=split).sources.values()
        counts = len(scored), independent_parts(scored).max() + 1
        yield [title, *map(str, counts), f"{scores.ap:.3f}", "{:.3f} to {:.3f}".format(*scores.ap_interval)]


def scale(count: int) -> list[str]:
    """Group thumbnails with a photo's spectrum, under names that tell nothing. Each has one noisy, panned copy."""
    random = np.random.default_rng(0)
    images = np.empty((count, SIDE, SIDE), np.uint8)
    for i in range(0, count, 2):
        layers = (random.normal(0, 22, (n, n)) for n in (3, 7, 15, 31))
        scene = 128 + sum(
            cv2.resize(each, (SIDE + 1, SIDE), interpolation=cv2.INTER_CUBIC) for each in layers
        )
        images[i], images[i + 1] = scene[:, 1:].clip(0, 255), random.normal(scene[:, :-1], 3).clip(0, 255)
    names = ["".join(letters) for letters in random.choice(list("bcdfghjk"), (count, 12))]
    tracemalloc.start()
    started = time.process_time()
    groups = group_thumbnails(names, images, range(count), 0.4).groups
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = np.mean(groups[::2] == groups[1::2])
    return [
        f"{count:,}",
        f"{seconds:.1f}",
        f"{peak / 1e6:.0f}",
        f"{found:.1%}",
        str(np.bincount(groups).max()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=[*SETTINGS, "scale"])
    parser.add_argument("weights", type=Path, nargs="?", help="nano's COCO weights")
    parser.add_argument("--data", type=Path, help="Roboflow's football export")
    args = parser.parse_args()
    if args.what == "scale":
        print(
            table(
                [
                    ["Images", "CPU seconds", "Peak MB", "Pairs found", "Largest group"],
                    *map(scale, (10_000, 100_000)),
                ]
            )
        )
        return
    with TemporaryDirectory() as folder:
        root = Path(folder)
        index = (
            drawn_clips(root / "drawn")
            if args.what == "drawn"
            else load_dataset(args.data, splits=["all"]).splits["all"]
        )
        rows = list(accuracy(index, args.weights, root, SETTINGS[args.what]))
    print(table([["Scored on", "Images", "Groups", "AP", "95% interval"], *rows]))


if __name__ == "__main__":
    main()
