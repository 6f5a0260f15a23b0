"""Draw augmented batches as the model will see them. It takes the same experiment and settings as `train`."""

from __future__ import annotations

import argparse
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from detector.cli.experiment import add_experiment_arguments, experiment_from
from detector.datasets.discovery.folders import OUTPUT_MARK, make_output_folder
from detector.drawing import save_sheet
from detector.errors import SettingError
from detector.exp.derived import as_given
from detector.outputs import check_outputs, foreign, recorded

if TYPE_CHECKING:
    from torch import Tensor

    from detector.models import DetectionModel, Grid
    from detector.structures import Batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    add = parser.add_argument
    add("-b", "--batch-size", metavar="N", help="images in a batch, of which up to 16 are drawn")
    add("-c", "--ckpt", help="the weights that choose the anchors: a file, or `pretrained`")
    add("--anchors", action="store_true", help="mark the anchors that SimOTA picks for each box")
    add("--batches", type=int, default=4, metavar="N", help="how many to draw (default: %(default)s)")
    add("--epoch", type=int, default=1, metavar="N", help="whose batches to draw (default: %(default)s)")
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help="where to write them (default: preview/ in the run's folder)",
    )


def run(args: argparse.Namespace) -> None:
    """Draw the first batches of an epoch. With the same seed, they are the run's own."""
    # Starting workers or filling a cache would take longer than a few batches do.
    exp = as_given(
        experiment_from(args, required=True, batch_size=args.batch_size), data_num_workers=0, cache="off"
    )
    folder, epoch, batches = (
        args.output or Path(exp.output_dir, exp.exp_name, "preview"),
        args.epoch,
        args.batches,
    )
    if not 1 <= epoch <= exp.max_epoch or batches < 1:
        raise SettingError(f"--epoch must be from 1 to {exp.max_epoch}, and --batches at least 1.")
    import torch

    from detector.engine.train import assemble
    from detector.exp.network import read_checkpoint
    from detector.exp.resolve import resolve
    from detector.exp.start import Start
    from detector.models import YOLOX
    from detector.reporting.preview import batch_sheet
    from detector.runtime.session import session
    from detector.runtime.watchdog import Watchdog

    with session(exp.device, exp.dist_backend, Watchdog(exp.stall_minutes)) as place:
        start = Start(weights=read_checkpoint(args.ckpt, exp) if args.ckpt else None)
        state, loader = assemble(resolve(exp, start, place.device), start, place.device)
        if args.anchors and not isinstance(state.model, YOLOX):
            raise SettingError("--anchors shows SimOTA's choice, which is for YOLOX's head. Leave it out.")
        model, schedule = state.model, state.schedule
        first = (epoch - 1) * schedule.steps_per_epoch
        last = min(first + batches, schedule.total_steps)
        paths = [folder / f"step_{step + 1}.jpg" for step in range(first, last)]
        check_outputs("The preview", paths, foreign(lambda _: (folder / OUTPUT_MARK).exists()))
        make_output_folder(folder)
        stream = islice(loader.batches(schedule.plan, first, model.pixels), len(paths))
        for batch, path in zip(stream, paths, strict=True):
            with torch.no_grad():
                assigned = _assigned(model, batch) if args.anchors else None
            with recorded(path):
                save_sheet(batch_sheet(batch, model.pixels, state.classes, assigned, state.task), path)
            logger.info(f"Wrote {path} (seed={state.exp.seed})")


def _assigned(model: DetectionModel, batch: Batch) -> tuple[Tensor, Grid]:
    """Return SimOTA's choice, by the task's own overlap as in the loss, and its grid."""
    from detector.losses import simota

    raw, grid = model(batch.images), model.grid(batch.images)
    if model.branch is None or batch.shapes is None:
        return simota(raw, batch.targets, batch.counts, grid), grid
    shapes = model.branch.loss(raw, batch.shapes, grid)
    return simota(raw[0], shapes.box_targets(batch.targets), batch.counts, grid, shapes.overlap), grid
