"""Detect objects in images, video or a camera. Example: detector predict -c best_ckpt.pth photos/ clip.mp4"""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count, islice
from pathlib import Path

from loguru import logger

from detector.cli.outputs import check_json_destination
from detector.cli.trained import (
    add_model_arguments,
    add_search_arguments,
    model_from,
    search_options,
    split_names,
)
from detector.datasets.discovery.folders import RESULTS_FOLDER
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.settings import TYPES
from detector.inference.detector import Detector
from detector.inference.inputs import Input, find_inputs
from detector.inference.predict import write_predictions
from detector.inference.video import import_av
from detector.inference.writers import (
    JsonWriter,
    PictureWriter,
    TrackWriter,
    WindowWriter,
    Writer,
    check_writers,
)
from detector.outputs import check_outputs
from detector.resources import keep_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector predict`."""
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, video, folder, pattern, camera number or URL")
    add_model_arguments(parser, "a checkpoint, an export")
    add("-b", "--batch-size", metavar="N", help="the batch size, in images, frames or tiles")
    add("--classes", metavar="A,B", help="keep only these classes, by name or number")
    add_search_arguments(parser)
    add("--stride", type=int, default=1, metavar="N", help="take every Nth frame of a video")
    add("--track", action="store_true", help="give objects ids, and write MOTChallenge text into DIR/tracks")

    add = parser.add_argument_group("results").add_argument
    add("--output", type=Path, metavar="DIR", help=f"for the results (default: runs/{RESULTS_FOLDER}/TIME)")
    add("--json", type=Path, metavar="FILE", help="write a list of file, bbox, score and name here")
    add("--txt", action="store_true", help="write YOLO text files into DIR/labels")
    add("--no-save", action="store_true", help="write no annotated images or videos")
    add("--show", action="store_true", help="show the annotated frames in a window; Q ends")
    add("--overwrite", action="store_true", help="replace earlier results in DIR, and never other files")

    add = parser.add_argument_group("pre-labelling").add_argument
    add("--dataset", type=Path, metavar="OUT", help="write the untouched images and their labels here")
    add("--to", type=_writable, metavar="FORMAT", help="the dataset's format: any that `convert` writes")
    add("--select", type=int, metavar="N", help="keep only the N images most worth labelling")


def _writable(word: str) -> str:
    """As `choices`, the formats would all be imported for every photo."""
    from detector.datasets.formats import WRITABLE

    if word.lower() not in WRITABLE:
        raise argparse.ArgumentTypeError(f"invalid choice: {word!r} (choose from {', '.join(WRITABLE)})")
    return word.lower()


def run(args: argparse.Namespace) -> None:
    """Predict on the sources. Mistakes are refused before anything is written."""
    words, args.settings = _sources_and_settings([*args.sources, *args.settings])
    _check_flags(args)
    sources = find_inputs(words, args.output)
    _check_sources(args, sources)
    detector, exp = model_from(args, eval_batch_size=args.batch_size)
    detector = detector.with_options(classes=_classes(args.classes, detector), **search_options(args))
    if detector.options_summary:
        logger.info(f"Using {detector.options_summary}")
    if exp.num_threads and (torch := sys.modules.get("torch")):  # Other runtimes have had theirs.
        torch.set_num_threads(exp.num_threads)

    with _new_folder(exp) if _uses_folder(args) and not args.output else nullcontext(args.output) as folder:
        _predict(args, detector, sources, folder)


def _predict(
    args: argparse.Namespace, detector: Detector, sources: Sequence[Input], folder: Path | None
) -> None:
    keep_freed_memory()
    writers = _writers(args, detector, sources, folder)
    if args.select:
        from detector.evaluation.candidate import with_origins
        from detector.inference.selection import SELECTION_CONFIDENCE, select_inputs

        sources = select_inputs(
            detector.with_confidence_at_most(SELECTION_CONFIDENCE).stream(sources, stride=args.stride),
            args.select,
            with_origins(detector).lineage,
        )
    batches = detector.stream_batches(sources, args.stride, args.track)
    if places := [str(place) for place in (args.dataset, folder, args.json) if place]:
        logger.info(f"Writing to {' and '.join(places)}")
    write_predictions(batches, writers)


def _check_flags(args: argparse.Namespace) -> None:
    if args.output and not _uses_folder(args):
        raise SettingError("With --no-save and without --txt, nothing goes into --output. Leave one out.")
    if bool(args.dataset) != bool(args.to):
        raise SettingError("--dataset and --to go together, as in --dataset to_label --to cvat.")
    if args.select is not None and args.select < 1:
        raise SettingError(f"--select is a number of images, at least 1, but is {args.select}.")
    if args.select and args.track:
        raise SettingError("--track needs the frames in between, which --select leaves out. Leave one out.")


def _check_sources(args: argparse.Namespace, sources: Sequence[Input]) -> None:
    kinds = {source.kind for source in sources}
    if args.stride > 1 and kinds == {"image"}:
        raise SettingError("--stride skips frames of a video, but the sources are all images. Leave it out.")
    if args.select and "live" in kinds:
        raise SettingError("--select must see every image first. Record the camera or stream to a file.")
    if "live" in kinds and not args.no_save:
        import_av()


def _uses_folder(args: argparse.Namespace) -> bool:
    return args.txt or args.track or not args.no_save


def _writers(
    args: argparse.Namespace, detector: Detector, sources: Sequence[Input], folder: Path | None
) -> list[Writer]:
    """Return the writers that the flags ask for, once it is sure that they replace nothing by mistake."""
    writers: list[Writer] = []
    if args.json:
        inputs = detector.path, args.exp_file, args.names, *(source.location for source in sources)
        check_json_destination(args.json, inputs)
        writers.append(JsonWriter(args.json))
    if folder and args.txt:
        from detector.inference.yolo_labels import YoloWriter

        writers.append(YoloWriter(folder / "labels", detector.classes, args.overwrite))
    if folder and args.track:
        writers.append(TrackWriter(folder / "tracks"))
    if folder and not args.no_save:
        writers.append(PictureWriter(folder))
    check_writers(writers, sources, args.overwrite)
    if args.dataset:
        from detector.inference.prelabels import DatasetWriter

        check_outputs(
            "The command", filter(None, (folder, args.json)), lambda _: None, outside=[args.dataset]
        )
        writers.append(DatasetWriter(args.dataset, args.to, detector.classes, sources, detector.info.task))
    if args.show:
        writers.append(WindowWriter())
    return writers


def _classes(text: str | None, detector: Detector) -> list[str] | None:
    """Split a list of classes at its commas, unless it is one name that has some."""
    if text is None:
        return None
    if text in detector.classes:
        return [text]
    return split_names(text)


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


@contextmanager
def _new_folder(exp: Exp) -> Iterator[Path]:
    """Claim a folder where YOLOX's demo writes, by making it. If nothing comes of the command, it is removed."""
    parent, now = Path(exp.output_dir, exp.exp_name or "", RESULTS_FOLDER), time.strftime("%Y_%m_%d_%H_%M_%S")
    new_parents = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    for number in count(1):
        folder = parent / (f"{now}-{number}" if number > 1 else now)
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            if not os.path.lexists(folder):  # It is a parent that is in the way, such as a broken link.
                raise
    try:
        yield folder
    finally:
        with suppress(OSError):
            for empty in (folder, *new_parents):
                empty.rmdir()
