"""Pictures of a run's batches, without training on them."""

from itertools import islice
from pathlib import Path

import torch
from loguru import logger

from detector.datasets.discovery.folders import make_output_folder
from detector.devices import claim_device
from detector.drawing import save_sheet
from detector.engine.resume import Start
from detector.engine.train import assemble
from detector.errors import SettingError
from detector.exp import Exp, resolve
from detector.exp.data import load_sources, select_classes
from detector.exp.network import read_checkpoint, use_machine
from detector.losses import simota
from detector.reporting.preview import batch_sheet
from detector.runtime.faults import explained_faults
from detector.runtime.watchdog import Watchdog


def preview(
    exp: Exp, ckpt: str | Path | None, folder: Path, *, epoch: int, batches: int, anchors: bool
) -> None:
    """Draw the first batches of an epoch, counted from 1. With the same seed, they are the run's own."""
    # Starting workers or filling a cache would take longer than a few batches do.
    exp = resolve.fresh_copy(exp, data_num_workers=0, cache="off")
    if not 1 <= epoch <= exp.max_epoch or batches < 1:
        raise SettingError(f"--epoch must be from 1 to {exp.max_epoch}, and --batches at least 1.")
    device = claim_device(exp.device)
    with explained_faults(Watchdog(exp.stall_minutes)), use_machine(exp, device):
        weights = read_checkpoint(ckpt, exp) if ckpt else None
        if weights is not None:
            resolve.from_starting_weights(exp, weights)
        sources = select_classes(load_sources(exp, ["train", "val"]), exp.classes)
        state, loader = assemble(exp, device, sources, Start(weights=weights))
        make_output_folder(folder)
        model, schedule = state.model, state.schedule
        first = (epoch - 1) * schedule.steps_per_epoch
        stream = islice(
            loader.batches(schedule.plan, first, model.pixels), min(batches, schedule.total_steps - first)
        )
        for step, batch in enumerate(stream, first + 1):
            grid, path = model.grid(batch.images), folder / f"step_{step}.jpg"
            assigned = None
            if anchors:
                with torch.no_grad():
                    assigned = simota(model(batch.images), batch.targets, batch.counts, grid), grid
            save_sheet(batch_sheet(batch, model.pixels, state.classes, assigned), path)
            logger.info(f"Wrote {path} (seed={exp.seed})")
