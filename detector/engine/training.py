"""Putting a run together. Everything that can be checked is, before the folder is changed."""

import math
import os
import textwrap
from contextlib import ExitStack
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from detector import distributed
from detector.checkpoint import Checkpoint, load_for_fine_tuning
from detector.data.seeding import shared_seed
from detector.datasets import Dataset, summarize
from detector.engine.batch_size import fit_batch_size
from detector.engine.faults import explained_faults
from detector.engine.feed import Feed
from detector.engine.journal import Journal
from detector.engine.network import build_network, open_checkpoint
from detector.engine.processes import fit_to_machine, take_place
from detector.engine.resuming import adopt_settings, check_same_run
from detector.engine.run_folder import RunFolder
from detector.engine.sources import check_num_classes, join_classes, load_sources
from detector.engine.state import RunState
from detector.engine.timeline import Timeline
from detector.engine.trainer import Trainer
from detector.engine.validation import Validator
from detector.engine.watchdog import Watchdog
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.exp.overrides import settings_of
from detector.exp.recipes import Situation, apply_recipe
from detector.files import write_json, write_text


def train(exp: Exp, ckpt: str | Path | None = None, *, resume: bool = False, overwrite: bool = False) -> Path:
    """Train an experiment, starting from the weights in `ckpt` if given, and return the run's folder.

    With `resume`, the run goes on from its folder's latest checkpoint, if there is one yet.
    The settings that `exp` leaves unset are filled in.
    """
    exp.exp_name = exp.exp_name or type(exp).__name__.lower()
    check_settings(exp)
    watchdog = Watchdog(exp.stall_minutes)
    with ExitStack() as stack, explained_faults(watchdog), take_place(exp) as device:
        folder = RunFolder(Path(exp.output_dir, exp.exp_name))
        distributed.on_main(lambda: stack.enter_context(folder.claimed()))
        resumed, weights = _starting_point(exp, folder, ckpt, resume, overwrite)

        watchdog.enter("reading the data")
        sources = load_sources(exp, ["train", "val"])
        state, feed, validator = _assemble(exp, device, sources, resumed, weights)
        watchdog.enter("trying out the evaluation")
        validator.rehearse(state.deployed_model)
        journal = Journal(state, folder, len(feed.dataset))
        trainer = Trainer(state, feed, validator, journal, watchdog)

        distributed.on_main(lambda: _write_down(state, sources, folder, fresh=resumed is None))
        history = resumed.training["history"] if resumed and resumed.training else ""
        with journal.open(history), watchdog.watching():
            trainer.fit()
        logger.info(f"Finished. The best AP was {state.timeline.best_ap:.4f}; its weights are {folder.best}")
        return folder.path


def _starting_point(
    exp: Exp, folder: RunFolder, ckpt: str | Path | None, resume: bool, overwrite: bool
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The checkpoint to resume, or else the weights to start from."""
    # Only the machine whose rank failed counts a restart.
    restarted = any(distributed.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))

    def look() -> Checkpoint | None:
        if resume or (restarted and folder.was_started_by(_launch_id())):
            return folder.find_resumable()
        if not overwrite:
            folder.check_unused()
        return None

    if resume and overwrite:
        raise SettingError("--resume continues a run and --overwrite replaces it. Give one of them.")
    resumed = distributed.on_main(look)
    if resumed is not None:
        if ckpt is not None:
            logger.info(f"The run has its own checkpoint, so {ckpt} is not needed.")
        logger.info(f"Resuming {resumed.path} after step {resumed.step}")
        adopt_settings(exp, resumed)
        return resumed, None
    if resume:
        logger.info(f"There is no checkpoint in {folder.path} yet: starting from the beginning.")
    return None, None if ckpt is None else open_checkpoint(ckpt, exp)


def _assemble(
    exp: Exp,
    device: torch.device,
    sources: dict[str, Dataset],
    resumed: Checkpoint | None,
    weights: Checkpoint | None,
) -> tuple[RunState, Feed, Validator]:
    classes = join_classes(sources)
    distributed.on_main(lambda: check_num_classes(exp, classes))
    indexes = {name: dataset.splits["train"].with_classes(classes) for name, dataset in sources.items()}
    images = sum(map(len, indexes.values()))
    data = {
        f"{name}/{split}": dataset.splits[split].fingerprint()
        for name, dataset in sources.items()
        for split in ("train", "val")
    }

    exp.num_classes = len(classes)
    exp.seed = shared_seed() if exp.seed is None else exp.seed
    fit_to_machine(exp, device)
    situation = Situation(images, distributed.world_size(), pretrained=weights is not None)
    if exp.auto_batch and exp.batch_size is None:
        exp.batch_size = fit_batch_size(exp, situation, device)
    apply_recipe(exp, situation)
    check_settings(exp, distributed.world_size())
    changed = distributed.on_main(lambda: check_same_run(exp, resumed, classes, data) if resumed else [])
    for name, dataset in sources.items():
        logger.info(f"{name}: " + "\n".join(summarize(dataset, exp.input_size)))

    torch.manual_seed(exp.seed)
    model = build_network(exp, device, resumed or weights)
    if weights is not None:
        distributed.main_first(lambda: load_for_fine_tuning(model, weights, classes))
    if exp.sync_bn and distributed.world_size() > 1:
        if device.type != "cuda":
            raise SettingError("sync_bn needs GPUs: torch has no SyncBatchNorm for CPUs.")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)

    saved = resumed.training["timeline"] if resumed and resumed.training else {}
    timeline = Timeline(exp, saved.get("steps_per_epoch") or math.ceil(images / exp.batch_size))
    state = RunState(exp, model, timeline, classes=classes, sources=sources, data=data)
    if resumed is not None:
        state.restore(resumed, changed)
    return state, Feed(exp, indexes, device), Validator(exp, sources, classes, device)


def _write_down(state: RunState, sources: dict[str, Dataset], folder: RunFolder, fresh: bool) -> None:
    timeline, settings = state.timeline, settings_of(state.exp)
    folder.begin(_launch_id(), timeline.step, fresh)
    write_json(folder.path / "settings.json", settings)
    held_out = [dataset.splits["val"] for dataset in sources.values() if dataset.held_out]
    if held_out:
        write_text(
            folder.path / "held_out.txt", "".join(f"{file}\n" for index in held_out for file in index.files)
        )
    shown = " ".join(
        f"{name}={_as_typed(value)}" for name, value in settings.items() if value not in (None, ())
    )
    logger.info("Settings:\n" + textwrap.fill(shown, 110, break_long_words=False, break_on_hyphens=False))
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    logger.info(
        f"Training {parameters:,} parameters on {distributed.world_size()} × {state.device.type} for "
        f"{timeline.epochs} epochs of {timeline.steps_per_epoch} steps, into {folder.path}"
    )


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join("x".join(map(str, item)) if isinstance(item, tuple) else str(item) for item in value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _launch_id() -> str:
    return os.environ.get("TORCHELASTIC_RUN_ID", "")
