"""Putting a run together. Everything that can be checked is, before the folder is changed."""

import textwrap
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.engine.assembly import assemble
from detector.engine.logger import Logger
from detector.engine.reports import report_on_run
from detector.engine.resume import Start, adopt_settings, starting_point
from detector.engine.run_dir import HELD_OUT_FILE, RunDir
from detector.engine.sources import load_sources, select_classes
from detector.engine.state import RunState
from detector.engine.trainer import Trainer
from detector.engine.validator import Validator
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.exp.parse import settings_of
from detector.files import write_json, write_text
from detector.reporting.callbacks import Callback
from detector.reporting.trackers import open_trackers
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import Place, init_distributed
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
    goes on with the epoch that it states, or with `start_epoch`, counted from 1.
    The settings that `exp` leaves unset are filled in.
    """
    exp.exp_name = exp.exp_name or type(exp).__name__.lower()
    check_settings(exp)
    if resume and overwrite:
        raise SettingError("--resume continues a run and --overwrite replaces it. Give one of them.")
    if start_epoch is not None and start_epoch < 1:
        raise SettingError(f"-e counts epochs from 1, but is {start_epoch}.")
    watchdog = Watchdog(exp.stall_minutes)
    with (
        ExitStack() as stack,
        explained_faults(watchdog),
        init_distributed(exp.device, exp.dist_backend, watchdog) as place,
    ):
        folder = RunDir(Path(exp.output_dir, exp.exp_name).resolve())
        distributed.on_main(lambda: stack.enter_context(folder.claimed()))
        restarted = distributed.on_main(lambda: folder.was_started_by(place.launch_id))
        if not (resume or restarted or overwrite):
            distributed.on_main(folder.check_unused)
        watchdog.enter("reading the checkpoint")
        start = distributed.on_main(lambda: starting_point(exp, folder, ckpt, resume, restarted, start_epoch))
        if start.resumed is not None:
            adopt_settings(exp, start.resumed, place.device)
        _run(exp, start, folder, place, watchdog, callbacks)
        return folder.path


def _run(
    exp: Exp, start: Start, folder: RunDir, place: Place, watchdog: Watchdog, callbacks: Iterable[Callback]
) -> None:
    """Whatever refers to the process group is built here, so that it is gone before the ranks part."""
    trackers = open_trackers(exp.trackers)

    watchdog.enter("reading the data")
    sources = select_classes(load_sources(exp, ["train", "val"]), exp.classes)
    state, feed = assemble(exp, place.device, sources, start)
    validator = Validator(exp, sources, state.classes, place.device)
    listeners = [*trackers, *exp.get_callbacks(), *callbacks]
    journal = Logger(state, folder, sum(map(len, feed.sources.values())), listeners)
    trainer = Trainer(state, feed, validator, journal, watchdog)
    watchdog.enter("trying out the evaluation")
    validator.sanity_check(state.deployed_model)

    distributed.on_main(lambda: _begin(folder, place.launch_id, start, state, sources))
    history = start.resumed.training["history"] if start.resumed and start.resumed.training else ""
    with journal.open(history), watchdog.watching():
        with shared_heap():
            trainer.fit()
        logger.info(f"Finished. The best AP was {state.timeline.best_ap:.4f}; its weights are {folder.best}")
        if exp.report:
            report_on_run(state, validator, folder, journal.rows(), watchdog)


def _begin(
    folder: RunDir, launch_id: str, start: Start, state: RunState, sources: dict[str, Dataset]
) -> None:
    """The first change to the folder."""
    if start.in_folder:
        folder.keep_yolox_checkpoints()
    folder.begin(launch_id, state.timeline.step, fresh=start.resumed is None and not start.in_folder)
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
