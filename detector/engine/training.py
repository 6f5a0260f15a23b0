"""Putting a run together. Everything that can be checked is, before the folder is changed."""

import math
import textwrap
from contextlib import ExitStack
from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint
from detector.data import RankGroups
from detector.data.seeding import shared_seed
from detector.datasets import Dataset, summarize
from detector.engine.batch_size import fit_batch_size
from detector.engine.faults import explained_faults
from detector.engine.feed import Feed
from detector.engine.journal import Journal
from detector.engine.network import build_network, has_backbone, prepare_to_train
from detector.engine.processes import fit_to_machine, shared_heap, take_place
from detector.engine.resuming import adopt_settings, check_same_run, starting_point
from detector.engine.run_folder import HELD_OUT_FILE, RunFolder
from detector.engine.sources import check_num_classes, join_classes, load_sources, select_classes
from detector.engine.state import RunState
from detector.engine.timeline import Timeline
from detector.engine.trainer import Trainer
from detector.engine.validation import Validator
from detector.engine.watchdog import Watchdog
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.exp.overrides import settings_of
from detector.exp.recipes import FEWEST_AT_ONCE, Situation, apply_recipe
from detector.files import write_json, write_text
from detector.models.yolox import OWN_BACKBONES


def train(exp: Exp, ckpt: str | Path | None = None, *, resume: bool = False, overwrite: bool = False) -> Path:
    """Train an experiment, starting from the weights in `ckpt` if given, and return the run's folder.

    With `resume`, the run goes on from its folder's latest checkpoint, if there is one yet.
    The settings that `exp` leaves unset are filled in.
    """
    exp.exp_name = exp.exp_name or type(exp).__name__.lower()
    check_settings(exp)
    if resume and overwrite:
        raise SettingError("--resume continues a run and --overwrite replaces it. Give one of them.")
    watchdog = Watchdog(exp.stall_minutes)
    with ExitStack() as stack, explained_faults(watchdog), take_place(exp, watchdog) as (device, launch_id):
        folder = RunFolder(Path(exp.output_dir, exp.exp_name).resolve())
        distributed.on_main(lambda: stack.enter_context(folder.claimed()))
        watchdog.enter("reading the checkpoint")
        resumed, weights = distributed.on_main(
            lambda: starting_point(exp, folder, ckpt, resume, overwrite, launch_id)
        )
        if resumed is not None:
            adopt_settings(exp, resumed, device)

        watchdog.enter("reading the data")
        sources = select_classes(load_sources(exp, ["train", "val"]), exp.classes)
        state, feed, validator = _assemble(exp, device, sources, resumed, weights)
        watchdog.enter("trying out the evaluation")
        validator.rehearse(state.deployed_model)
        journal = Journal(state, folder, sum(map(len, feed.sources.values())))
        trainer = Trainer(state, feed, validator, journal, watchdog)

        distributed.on_main(lambda: folder.begin(launch_id, state.timeline.step, fresh=resumed is None))
        distributed.on_main(lambda: _write_down(state, sources, folder))
        history = resumed.training["history"] if resumed and resumed.training else ""
        with journal.open(history), watchdog.watching(), shared_heap():
            trainer.fit()
        logger.info(f"Finished. The best AP was {state.timeline.best_ap:.4f}; its weights are {folder.best}")
        return folder.path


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
    data = {
        f"{name}/{split}": dataset.splits[split].fingerprint()
        for name, dataset in sources.items()
        for split in ("train", "val")
    }

    exp.num_classes = len(classes)
    exp.seed = shared_seed() if exp.seed is None else exp.seed
    fit_to_machine(exp, device)
    if exp.pretrained_backbone is None:
        exp.pretrained_backbone = exp.backbone not in OWN_BACKBONES and not has_backbone(
            resumed or weights, exp
        )
    pretrained = weights is not None or exp.pretrained_backbone
    situation = Situation.of(indexes.values(), exp.input_size, distributed.world_size(), pretrained)
    if exp.auto_batch and exp.batch_size is None:
        exp.batch_size = fit_batch_size(exp, situation, device)
    apply_recipe(exp, situation)
    check_settings(exp, distributed.world_size())
    at_once = exp.batch_size // (exp.accumulate * (1 if exp.sync_bn else distributed.world_size()))
    if at_once < min(FEWEST_AT_ONCE, exp.batch_size):
        logger.warning(f"BatchNorm sees only {at_once} images at a time, which can harm accuracy. Raise -b.")
    if exp.rank_groups:  # Refuses too few ranks.
        RankGroups(dict.fromkeys(sources, 1))
    changed = distributed.on_main(lambda: check_same_run(exp, resumed, classes, data) if resumed else [])
    for name, dataset in sources.items():
        logger.info(f"{name}: " + "\n".join(summarize(dataset, exp.input_size)))

    torch.manual_seed(exp.seed)
    model = build_network(exp, device, resumed or weights)
    distributed.main_first(lambda: prepare_to_train(model, exp, weights, classes))

    saved = resumed.training["timeline"] if resumed and resumed.training else {}
    timeline = Timeline(exp, saved.get("steps_per_epoch") or math.ceil(situation.images / exp.batch_size))
    state = RunState(exp, model, timeline, classes=classes, sources=sources, data=data)
    if resumed is not None:
        state.restore(resumed, changed)
    return state, Feed(exp, indexes, device), Validator(exp, sources, classes, device)


def _write_down(state: RunState, sources: dict[str, Dataset], folder: RunFolder) -> None:
    timeline, settings = state.timeline, settings_of(state.exp)
    write_json(folder.path / "settings.json", settings)
    held_out = [dataset.splits["val"] for dataset in sources.values() if dataset.held_out]
    if held_out:
        write_text(
            folder.path / HELD_OUT_FILE, "".join(f"{file}\n" for index in held_out for file in index.files)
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
