"""Detect objects in images, video or a camera. Example: detector predict -c best_ckpt.pth photos/ clip.mp4"""

import argparse
import os
import time
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path

import torch
from loguru import logger

from detector.cli.trained import add_model_arguments, check_json_destination, model_from
from detector.datasets.discovery.folders import RESULTS_FOLDER
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.settings import TYPES
from detector.inference.detector import OVERLAP, check_slicing
from detector.inference.inputs import find_inputs
from detector.inference.predict import check_destinations, predict
from detector.inference.writers import JsonWriter, PictureWriter, WindowWriter, Writer, YoloWriter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, video, folder, pattern, camera number or URL")
    add_model_arguments(parser, "a checkpoint, an ONNX file")
    add("-b", "--batch-size", metavar="N", help="images, frames or tiles at a time")
    add(
        "--tile",
        type=int,
        metavar="N",
        help="also search tiles of this side, for small objects in large images",
    )
    add(
        "--overlap",
        type=float,
        metavar="X",
        help=f"the share that neighbouring tiles have in common ({OVERLAP})",
    )
    add = parser.add_argument_group("results").add_argument
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help=f"for pictures and text (default: runs/{RESULTS_FOLDER}/TIME)",
    )
    add("--json", type=Path, metavar="FILE", help="write a list of file, bbox, score and name here")
    add("--txt", action="store_true", help="write YOLO text files into DIR/labels")
    add("--no-save", action="store_true", help="write no annotated images or videos")
    add("--show", action="store_true", help="show the annotated frames in a window; Q ends")
    add("--overwrite", action="store_true", help="replace earlier results in DIR")


def run(args: argparse.Namespace) -> None:
    words, args.settings = _sources_and_settings([*args.sources, *args.settings])
    if args.overlap is not None and args.tile is None:
        raise SettingError("--overlap is between tiles. Give their side with --tile.")
    check_slicing(args.tile, overlap := OVERLAP if args.overlap is None else args.overlap)
    if args.output and args.no_save and not args.txt:
        raise SettingError("With --no-save and without --txt, nothing goes into --output. Leave one out.")
    sources = find_inputs(words, args.output)
    detector, exp = model_from(args, eval_batch_size=args.batch_size)
    if exp.num_threads:
        torch.set_num_threads(exp.num_threads)

    folder = args.output or _new_folder(exp)
    writers: list[Writer] = []
    if args.json:
        inputs = detector.path, args.exp_file, args.names, *(source.location for source in sources)
        check_json_destination("--json", args.json, inputs)
        writers.append(JsonWriter(args.json))
    if args.txt:
        writers.append(YoloWriter(folder / "labels", detector.classes, args.overwrite))
    if not args.no_save:
        writers.append(PictureWriter(folder))
    check_destinations(sources, writers, args.overwrite)
    if args.show:
        writers.append(WindowWriter())
    if places := [str(place) for place in ((args.txt or not args.no_save) and folder, args.json) if place]:
        logger.info(f"Writing to {' and '.join(places)}")
    predict(detector, sources, writers, args.tile, overlap)


def _sources_and_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A word that names a file is a source, whatever it looks like."""
    sources, settings, remaining = [], [], iter(words)
    for word in remaining:
        name, equals, _ = word.replace("-", "_").partition("=")
        if os.path.lexists(word) or not (name in TYPES or (equals and name.isidentifier())):
            sources.append(word)
        else:
            settings += [word] if equals else [word, *islice(remaining, 1)]
    if not sources:
        raise SettingError("Give a source: an image, a video, a folder, a pattern or a camera's number.")
    return sources, settings


def _new_folder(exp: Exp) -> Path:
    """Where YOLOX's demo writes."""
    parent, now = Path(exp.output_dir, exp.exp_name or "", RESULTS_FOLDER), time.strftime("%Y_%m_%d_%H_%M_%S")
    folders = (parent / (f"{now}-{number}" if number > 1 else now) for number in count(1))
    return next(folder for folder in folders if not folder.exists())
