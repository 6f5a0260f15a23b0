"""Pictures of a run's batches, without training on them."""

from itertools import islice
from pathlib import Path

import torch
from loguru import logger

from detector.datasets.discovery.folders import make_output_folder
from detector.engine.assembly import assemble
from detector.engine.model import read_checkpoint
from detector.engine.resume import Start
from detector.engine.sources import load_sources, select_classes
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.losses import simota
from detector.reporting.preview import batch_sheet, save_sheet
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import init_distributed
from detector.runtime.watchdog import Watchdog


def preview(
    exp: Exp, ckpt: str | Path | None, folder: Path, *, epoch: int, batches: int, anchors: bool
) -> None:
    """Draw the first batches of an epoch, counted from 1. With the same seed, they are the run's own."""
    check_settings(exp)
    if not 1 <= epoch <= exp.max_epoch or batches < 1:
        raise SettingError(f"--epoch must be from 1 to {exp.max_epoch}, and --batches at least 1.")
    exp.data_num_workers = 0  # They would take longer to start than a few batches do.
    watchdog = Watchdog(exp.stall_minutes)
    with (
        explained_faults(watchdog),
        init_distributed(exp.device, exp.dist_backend, watchdog) as (device, _),
        torch.no_grad(),
    ):
        sources = select_classes(load_sources(exp, ["train", "val"]), exp.classes)
        state, feed = assemble(
            exp, device, sources, Start(weights=read_checkpoint(ckpt, exp) if ckpt else None)
        )
        make_output_folder(folder)
        model, timeline = state.model, state.timeline
        first = (epoch - 1) * timeline.steps_per_epoch
        stream = feed.batches(timeline.plan, first, model.pixels)
        for step, batch in enumerate(islice(stream, min(batches, timeline.total_steps - first)), first + 1):
            grid = model.grid(batch.images)
            assigned = (
                (simota(model(batch.images), batch.targets, batch.counts, grid), grid) if anchors else None
            )
            path = folder / f"step_{step}.jpg"
            save_sheet(batch_sheet(batch, model.pixels, state.classes, assigned), path)
            logger.info(f"Wrote {path} (seed={exp.seed})")
