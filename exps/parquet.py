"""Training on a Hugging Face style dataset of parquet files, without unpacking its images.

    detector train -f exps/parquet.py -c pretrained data_dir=FOLDER
    detector train -f exps/parquet.py -c pretrained url=hf://datasets/OWNER/NAME

It needs pyarrow and fsspec, and fsspec's package for a remote store. Files are named after their split, as in
data/train-00000-of-00002.parquet. A row has an `image`, and `objects` with COCO's `bbox` and a `category`.

Parquet is read in whole row groups, which is slow in random order. If the images do not fit in RAM, add cache=disk.
"""

import json
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet as pq

from detector.datasets import Record, load_records
from detector.errors import DataError
from detector.exp import Nano


class Images:
    """Gives the bytes of "FILE/GROUP/ROW". It holds no open file, so each loader worker can have a copy."""

    def __init__(self, fs, top):
        self.fs, self.top = fs, top
        self.last_group, self.images = None, []

    def __call__(self, name):
        file, group, row = name.rsplit("/", 2)
        if self.last_group != (file, group):
            with self.fs.open(f"{self.top}/{file}") as stream:
                table = pq.ParquetFile(stream).read_row_group(int(group), ["image"], use_threads=False)
            self.last_group, self.images = (file, group), table["image"].to_pylist()
        return self.images[int(row)]["bytes"]


def records_in(fs, top, files):
    for file in files:
        with fs.open(f"{top}/{file}") as stream:
            parquet = pq.ParquetFile(stream)
            for group in range(parquet.num_row_groups):
                for row, objects in enumerate(
                    parquet.read_row_group(group, ["objects"])["objects"].to_pylist()
                ):
                    boxes = np.array(objects["bbox"], float).reshape(-1, 4)
                    boxes[:, 2:] += boxes[:, :2]
                    yield Record(f"{file}/{group}/{row}", None, boxes, objects["category"])


def class_names(fs, path):
    """Hugging Face keeps them in the schema, in a feature that its versions nest in different ways."""
    with fs.open(path) as stream:
        metadata = pq.read_schema(stream).metadata or {}
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"]["objects"]
        while "names" not in feature:
            feature = feature.get("category") or feature["feature"]
    except KeyError:
        raise DataError(f"{path} does not name its classes. List them in {__file__}.") from None
    return feature["names"]


class Exp(Nano):
    url = ""

    def find_data(self, splits):
        return Path.cwd() if self.url else super().find_data(splits)

    def get_data(self, folder, splits):
        is_extra = str(folder) in self.extra_data
        source = str(folder) if is_extra or not self.url else self.url
        fs, top = fsspec.url_to_fs(source)
        files = [path.removeprefix(top).lstrip("/") for path in fs.find(top) if path.endswith(".parquet")]
        if is_extra and not files:  # Such as corrected labels, in a format of files.
            return super().get_data(folder, splits)
        if not files:
            raise DataError(f"There are no parquet files in {source}.")
        shards = {
            split: [file for file in files if Path(file).name.startswith(split)]
            for split in ("train", "val", "test")
        }
        return load_records(
            folder,
            class_names(fs, f"{top}/{files[0]}"),
            {split: records_in(fs, top, own) for split, own in shards.items() if own},
            Images(fs, top),
            splits=splits,
            val_fraction=self.val_fraction,
            version=str([fs.ukey(f"{top}/{file}") for file in files]),
        )
