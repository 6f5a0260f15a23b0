"""Putting a run together. Everything that can be checked is, before the run's folder is changed."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint.info import Lineage
from detector.datasets import Dataset, summarize
from detector.datasets.images.digests import image_digests
from detector.engine.loader import TrainLoader
from detector.engine.logger import Logger
from detector.engine.model import prepare_to_train
from detector.engine.resume import check_same_run, resume_yolox, starting_point
from detector.engine.run_dir import RunDir
from detector.engine.schedule import Schedule
from detector.engine.state import RunState, fingerprints_of
from detector.engine.teacher import Teacher
from detector.engine.trainer import Trainer
from detector.errors import SettingError
from detector.evaluation.validator import Validator
from detector.exp import Exp
from detector.exp.data import copies_of_trained, lineage_of, recover_lineage
from detector.exp.derived import as_given, publish
from detector.exp.experiment import call_hook
from detector.exp.inheritance import check_what_is_left, without_validation_images
from detector.exp.network import build_network, uses_channels_last
from detector.exp.recipes import MIN_BATCH_PER_RANK, training_fit
from detector.exp.resolve import Run, resolve, run_folder
from detector.exp.settings import settings_of
from detector.exp.start import Start
from detector.models.adapter import FoundationYOLOX
from detector.reporting.callbacks import Callback
from detector.reporting.trackers import open_trackers
from detector.runtime.process_group import Place
from detector.runtime.session import session
from detector.runtime.trial import check_device
from detector.runtime.watchdog import Watchdog
from detector.runtime.workers import shared_heap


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
    given = as_given(exp)
    if resume and overwrite:
        raise SettingError(
            "`resume=True` continues a run and `overwrite=True` replaces it. Give one of them."
        )
    if start_epoch is not None and start_epoch < 1:
        raise SettingError(f"`start_epoch` counts epochs from 1, but is {start_epoch}.")
    watchdog, run_dir = Watchdog(given.stall_minutes), RunDir(run_folder(given))
    with ExitStack() as stack, session(given.device, given.dist_backend, watchdog) as place:
        distributed.on_main(lambda: stack.enter_context(run_dir.claimed()))
        restarted = distributed.on_main(lambda: run_dir.was_started_by(place.launch_id))
        if not (resume or restarted or overwrite):
            distributed.on_main(run_dir.check_unused)
        watchdog.enter("reading the checkpoint and the data")
        start = distributed.on_main(
            lambda: starting_point(given, run_dir, ckpt, resume, restarted, start_epoch)
        )
        distributed.on_main(lambda: run_dir.check_replaceable(start.is_fresh, given.report))
        run = resolve(given, start, place.device)
        stack.callback(publish, run.exp, exp)
        watchdog.minutes = run.exp.stall_minutes
        _train(run, start, run_dir, place, watchdog, callbacks)
        return run_dir.path


def assemble(run: Run, start: Start, device: torch.device) -> tuple[RunState, TrainLoader]:
    """Build the run's state and its loader. Nothing is written."""
    exp, resumed, weights = run.exp, start.resumed, start.weights
    changed = distributed.on_main(
        lambda: check_same_run(exp, resumed, fingerprints_of(run)) if resumed else []
    )
    for name, dataset in run.sources.items():
        logger.info(f"{name}: " + "\n".join(summarize(dataset, training_fit(exp, run.train[name]))))
    at_once = exp.batch_size // (exp.accumulate * (1 if exp.sync_bn else distributed.world_size()))
    if at_once < min(MIN_BATCH_PER_RANK, exp.batch_size):
        logger.warning(
            f"BatchNorm sees only {at_once} images at a time, which can harm accuracy. Raise batch_size."
        )

    torch.set_num_threads(exp.num_threads)
    torch.manual_seed(exp.seed)
    model = build_network(exp, device, resumed or weights, run.task)
    distributed.main_first(lambda: prepare_to_train(model, run, weights, resuming=resumed is not None))
    images = sum(map(len, run.train.values()))
    steps_per_epoch = start.saved("timeline", {}).get("steps_per_epoch") or math.ceil(images / exp.batch_size)
    state = RunState(run, model, Schedule(exp, steps_per_epoch))
    if resumed is not None:
        state.restore(resumed, changed)
    elif weights is not None and run.yolox_epochs is not None:
        resume_yolox(state, weights, run.yolox_epochs)
    return state, TrainLoader(exp, run.train, device)


def _train(
    run: Run, start: Start, run_dir: RunDir, place: Place, watchdog: Watchdog, callbacks: Iterable[Callback]
) -> None:
    """Whatever refers to the process group is built here, so that it is gone before the ranks part."""
    exp = run.exp
    trackers = open_trackers(exp.trackers)
    watchdog.enter("trying out the device")
    check_device(
        place.device,
        exp.precision,
        channels_last=uses_channels_last(exp, place.device),
        compiled=exp.compile,
        optimizers=[exp.optimizer_type],
    )

    watchdog.enter("reading the images")
    teacher = None
    if exp.unlabelled and exp.teacher and not start.resumed:
        teacher = Teacher.open(exp, run.classes, run.task, place.device)
        run = _taught_by(teacher, run)
    state, loader = assemble(run, start, place.device)
    state.lineage = distributed.on_main(lambda: _lineage(run))
    validator = Validator(exp, run.sources, state.detector())
    listeners = [*trackers, *_callbacks_of(exp), *callbacks]
    run_logger = Logger(state, run_dir, len(loader.dataset), listeners)
    trainer = Trainer(state, loader, validator, run_dir, run_logger, watchdog)
    watchdog.enter("trying out the evaluation")
    validator.sanity_check(state.detector())
    if teacher is not None:
        trainer.label_photos(teacher)
        del teacher  # Its memory is free for training.

    distributed.on_main(lambda: _begin(run_dir, place.launch_id, start, state, run.sources))
    with run_logger.open(start.saved("history", "")), watchdog.watching():
        with shared_heap():
            trainer.fit(start)
        trainer.sum_up()


def _lineage(run: Run) -> Lineage:
    """Return the run's own images, and those that its starting weights and its teacher were trained on."""
    own = lineage_of(run.sources)
    return replace(
        own, trained=own.trained.union(run.seen_before, image_digests(run.photos) if run.photos else ())
    )


def _taught_by(teacher: Teacher, run: Run) -> Run:
    """A teacher is an ancestor: what it was trained on reaches the student, and so cannot validate it."""
    info = teacher.detector.info
    lineage = distributed.on_main(lambda: info.lineage or recover_lineage(info.settings))
    if lineage is None:
        _check_same_hold_out(info.settings, run)
        logger.warning(
            f"The teacher {run.exp.teacher} does not record what it was trained on. If that includes this run's "
            "validation images, AP is too high."
        )
        return run
    seen = lineage.trained | distributed.on_main(
        lambda: copies_of_trained(run.sources, info.settings, lineage)
    )
    fair = {name: without_validation_images(dataset, seen) for name, dataset in run.sources.items()}
    check_what_is_left(run.sources, fair, f"The teacher {run.exp.teacher}")
    return run._replace(sources=fair, seen_before=run.seen_before | seen)


def _check_same_hold_out(teachers: Mapping[str, Any], run: Run) -> None:
    """A teacher with these settings has the data's classes. If it had its images too, only its own split is fair."""
    exp = run.exp
    rule, share = teachers.get("split_by", "name"), teachers.get("val_fraction", exp.val_fraction)
    is_held_out = any(dataset.held_out for dataset in run.sources.values())
    if is_held_out and (exp.split_by != rule or exp.val_fraction > share or exp.fold):
        raise SettingError(
            f"The teacher {exp.teacher} does not record what it was trained on, and held out other images than this "
            f"run would. Give split_by={rule} val_fraction={share:g} and no fold for its split, or name images that "
            "are new to it with val_ann and val_images."
        )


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
    if not start.is_fresh:
        run_dir.keep_yolox_checkpoints()
    run_dir.begin(launch_id, schedule.step, fresh=start.is_fresh)
    run_dir.describe(settings, [file for dataset in sources.values() for file in dataset.held_out_files()])
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    logger.info(
        f"Training {parameters:,} parameters on {distributed.world_size()} × {state.device.type} for "
        f"{schedule.epochs} epochs of {schedule.steps_per_epoch} steps, into {run_dir.path}"
    )
    if isinstance(state.model, FoundationYOLOX):
        logger.info(state.model.describe_cost(state.exp.test_size))
