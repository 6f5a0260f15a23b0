"""Putting a run together. Everything that can be checked is, before the run's folder is changed."""

import math
import textwrap
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.datasets import Dataset, summarize
from detector.engine.loader import TrainLoader
from detector.engine.logger import Logger
from detector.engine.model import prepare_to_train
from detector.engine.resume import (
    Start,
    check_model_is_known,
    check_same_classes,
    check_same_run,
    resume_yolox,
    starting_point,
    warn_about_left_out_data,
    yolox_epochs_done,
)
from detector.engine.run_dir import RunDir
from detector.engine.schedule import Schedule
from detector.engine.state import RunState
from detector.engine.trainer import Trainer
from detector.errors import SettingError
from detector.evaluation.validator import Validator
from detector.exp import Exp, resolve
from detector.exp.data import join_classes, load_sources, resolve_for_data, select_classes
from detector.exp.experiment import call_hook
from detector.exp.network import build_network, use_machine, uses_channels_last
from detector.exp.recipes import training_fit
from detector.exp.settings import settings_of
from detector.reporting.callbacks import Callback
from detector.reporting.trackers import open_trackers
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import Place, init_distributed
from detector.runtime.trial import check_device
from detector.runtime.watchdog import Watchdog
from detector.runtime.workers import shared_heap
from detector.text import as_typed


def train(
    exp: Exp,
    ckpt: str | Path | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    start_epoch: int | None = None,
    callbacks: Iterable[Callback] = (),
) -> Path:
    """Train an experiment, starting from the weights in `ckpt` if given, and return the run's folder.

    With `resume`, the run goes on from its folder's latest checkpoint, if there is one yet. A YOLOX checkpoint
    goes on with the epoch that it states, or with `start_epoch`, counted from 1. Afterwards `exp` shows the values
    that were derived for its unset settings. They do not carry over: the next call derives them anew.
    """
    resolve.begin_run(exp)
    if resume and overwrite:
        raise SettingError(
            "`resume=True` continues a run and `overwrite=True` replaces it. Give one of them."
        )
    if start_epoch is not None and start_epoch < 1:
        raise SettingError(f"`start_epoch` counts epochs from 1, but is {start_epoch}.")
    watchdog = Watchdog(exp.stall_minutes)
    with (
        ExitStack() as stack,
        explained_faults(watchdog),
        init_distributed(exp.device, exp.dist_backend, watchdog) as place,
    ):
        run_dir = RunDir(Path(exp.output_dir, exp.exp_name).resolve())
        distributed.on_main(lambda: stack.enter_context(run_dir.claimed()))
        restarted = distributed.on_main(lambda: run_dir.was_started_by(place.launch_id))
        if not (resume or restarted or overwrite):
            distributed.on_main(run_dir.check_unused)
        watchdog.enter("reading the checkpoint")
        start = distributed.on_main(
            lambda: starting_point(exp, run_dir, ckpt, resume, restarted, start_epoch)
        )
        if start.resumed is not None:
            resolve.from_resumed_run(exp, start.resumed.settings, start.began_on(place.device))
            watchdog.minutes = exp.stall_minutes
        elif start.weights is not None:
            resolve.from_starting_weights(exp, start.weights)
            warn_about_left_out_data(exp, start.weights)
        check_model_is_known(exp, start.resumed or start.weights)
        with use_machine(exp, place.device):
            _run(exp, start, run_dir, place, watchdog, callbacks)
        return run_dir.path


def assemble(
    exp: Exp, device: torch.device, sources: dict[str, Dataset], start: Start
) -> tuple[RunState, TrainLoader]:
    """Resolve the remaining settings, and build the run's state and loader. Nothing is written."""
    resumed, weights, classes = start.resumed, start.weights, join_classes(sources)
    if resumed is not None:
        distributed.on_main(lambda: check_same_classes(resumed, classes))
    distributed.main_first(lambda: resolve.from_classes(exp, classes))
    indexes = {name: dataset.splits["train"].with_classes(classes) for name, dataset in sources.items()}
    yolox_epochs = distributed.on_main(lambda: yolox_epochs_done(start, exp))
    resolve.from_starting_point(exp, weights, resumed, continues_yolox=yolox_epochs is not None)
    val = [dataset.splits["val"] for dataset in sources.values()]
    resolve_for_data(exp, device, [*indexes.values()], val, weights, resuming=resumed is not None)

    fingerprints = {
        f"{name}/{split}": dataset.splits[split].fingerprint()
        for name, dataset in sources.items()
        for split in ("train", "val")
    }
    changed = distributed.on_main(lambda: check_same_run(exp, resumed, fingerprints) if resumed else [])
    for name, dataset in sources.items():
        logger.info(f"{name}: " + "\n".join(summarize(dataset, training_fit(exp, indexes[name]))))

    torch.manual_seed(exp.seed)
    model = build_network(exp, device, resumed or weights)
    distributed.main_first(
        lambda: prepare_to_train(model, exp, weights, classes, resuming=resumed is not None)
    )
    steps_per_epoch = start.saved("timeline", {}).get("steps_per_epoch") or math.ceil(
        sum(map(len, indexes.values())) / exp.batch_size
    )
    state = RunState(exp, model, Schedule(exp, steps_per_epoch), classes, sources, fingerprints)
    if resumed is not None:
        state.restore(resumed, changed)
    elif weights is not None and yolox_epochs is not None:
        resume_yolox(state, weights, yolox_epochs)
    return state, TrainLoader(exp, indexes, device)


def _run(
    exp: Exp, start: Start, run_dir: RunDir, place: Place, watchdog: Watchdog, callbacks: Iterable[Callback]
) -> None:
    """Whatever refers to the process group is built here, so that it is gone before the ranks part."""
    trackers = open_trackers(exp.trackers)
    watchdog.enter("trying out the device")
    check_device(
        place.device, exp.precision, channels_last=uses_channels_last(exp, place.device), compiled=exp.compile
    )

    watchdog.enter("reading the data")
    sources = select_classes(load_sources(exp, ["train", "val"]), exp.classes)
    state, loader = assemble(exp, place.device, sources, start)
    validator = Validator(exp, sources, place.device)
    listeners = [*trackers, *_callbacks_of(exp), *callbacks]
    run_logger = Logger(state, run_dir, len(loader.dataset), listeners)
    trainer = Trainer(state, loader, validator, run_dir, run_logger, watchdog)
    watchdog.enter("trying out the evaluation")
    validator.sanity_check(state.detector())

    distributed.on_main(lambda: _begin(run_dir, place.launch_id, start, state, sources))
    with run_logger.open(start.saved("history", "")), watchdog.watching():
        with shared_heap():
            trainer.fit(start)
        trainer.sum_up()


def _callbacks_of(exp: Exp) -> list[Callback]:
    callbacks = list(call_hook(exp.get_callbacks, Iterable))
    for callback in callbacks:
        if isinstance(callback, type) or not hasattr(callback, "on_metrics"):
            raise SettingError(f"get_callbacks must return instances of Callback, not {callback!r}.")
    return callbacks


def _begin(
    run_dir: RunDir, launch_id: str, start: Start, state: RunState, sources: dict[str, Dataset]
) -> None:
    """Make the first changes to the folder, and say what is about to be trained."""
    schedule, settings = state.schedule, settings_of(state.exp)
    if start.in_run_dir:
        run_dir.keep_yolox_checkpoints()
    run_dir.begin(launch_id, schedule.step, fresh=start.resumed is None and not start.in_run_dir)
    run_dir.describe(settings, [file for dataset in sources.values() for file in dataset.held_out_files()])
    shown = " ".join(
        f"{name}={as_typed(value)}" for name, value in settings.items() if value not in (None, ())
    )
    logger.info("Settings:\n" + textwrap.fill(shown, 110, break_long_words=False, break_on_hyphens=False))
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    logger.info(
        f"Training {parameters:,} parameters on {distributed.world_size()} × {state.device.type} for "
        f"{schedule.epochs} epochs of {schedule.steps_per_epoch} steps, into {run_dir.path}"
    )
