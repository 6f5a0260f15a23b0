"""Whether the labelling tools' own parsers find our boxes in the datasets that we write. It exits with 1 if not.

    python tools/benchmarks/label_tools.py [--environment .venv-labels]

The tools are installed into an environment of their own. Each format is written as labels and as predictions,
with and without splits, for images that include awkward names, a background image and an EXIF rotation.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from itertools import product
from pathlib import Path

import numpy as np
import PIL.Image

from detector.datasets import Dataset, Index, Record
from detector.datasets.formats import FORMATS
from detector.datasets.write import write_dataset

HERE = Path(__file__).parent
PACKAGES = ("labelme==6.3.1", "label-studio-sdk==2.1.2", "datumaro==1.13.12")
CLASSES = ("cat", "traffic light", "猫 <é> & 'b'")
HEIGHT, WIDTH = 80, 100
BOXES = {
    "plain": [(0, 10, 20, 50, 60), (1, 40.5, 8.25, 90, 72)],
    "my photo é": [(2, 0, 0, WIDTH, HEIGHT)],
    "turned": [(1, 5, 4, 95, 44)],
    "background": [],
}


def install(environment: Path) -> Path:
    python = environment / "bin/python"
    if not python.exists():
        venv.create(environment, with_pip=True, symlinks=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PACKAGES], check=True)
    return python


def draw(folder: Path) -> Index:
    records = []
    for name, rows in BOXES.items():
        image = PIL.Image.new("RGB", (HEIGHT, WIDTH) if name == "turned" else (WIDTH, HEIGHT))
        exif = image.getexif()
        exif[274] = 6 if name == "turned" else 1
        image.save(file := folder / f"{name}.jpg", exif=exif)
        records.append(
            Record(str(file), (HEIGHT, WIDTH), [row[1:] for row in rows], [row[0] for row in rows])
        )
    return Index.from_records(CLASSES, records)


def agrees(found: list[list]) -> bool:
    """Whether rows of an image's stem, a class and four corners are those of `BOXES`."""
    written = [[name, CLASSES[label], *box] for name, rows in BOXES.items() for label, *box in rows]
    found, written = sorted(found), sorted(written)
    same_names = [row[:2] for row in found] == [row[:2] for row in written]
    return same_names and np.allclose([row[2:] for row in found], [row[2:] for row in written], atol=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--environment", type=Path, default=HERE.parents[1] / ".venv-labels")
    python = install(parser.parse_args().environment)
    writable = [
        name for name, format in FORMATS.items() if format.write and name != "dota"
    ]  # No parser of its own.
    with tempfile.TemporaryDirectory() as temporary:
        folder, outs = Path(temporary), []
        index = draw(folder)
        arrangements = {"all": index}, {"train": index.select([0, 1]), "val": index.select([2, 3])}
        for to, splits, kind in product(writable, arrangements, ("labels", "predictions")):
            scores = {name: np.full(len(split.boxes), 0.5) for name, split in splits.items()}
            outs.append(folder / to / "-".join([*splits, kind]))
            dataset = Dataset("", folder, CLASSES, splits)
            write_dataset(
                dataset, outs[-1], to, copy_images=True, scores=scores if kind == "predictions" else None
            )
        command = [python, HERE / "peer_label_tools.py", *outs]
        results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    failures = 0
    for out, found in zip(outs, results, strict=True):
        is_right = isinstance(found, list) and agrees(found)
        print(f"{out.parent.name:<12}{out.name:<24}{'the same boxes' if is_right else found}")
        failures += not is_right
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
