"""The reports that end a training run and an evaluation."""

from pathlib import Path

from loguru import logger

from detector import distributed
from detector.checkpoint import load_checkpoint, load_weights
from detector.engine.run_dir import RunDir
from detector.engine.state import RunState
from detector.engine.validator import Results, Validator
from detector.errors import UsageError
from detector.exp import Exp
from detector.reporting.report import Evaluated, History, write_report
from detector.runtime.watchdog import Watchdog
from detector.structures import Detections


def report_on_run(
    state: RunState, validator: Validator, folder: RunDir, history: History, watchdog: Watchdog
) -> None:
    """On the best weights, which are the ones deployed. The run must be over: they replace its own."""

    def go_on(images: int) -> bool:
        watchdog.enter("evaluating the best weights for the report")
        return True

    # A finished run that is resumed into another folder has only the weights that it ended with.
    best = distributed.on_main(
        lambda: load_checkpoint(folder.best) if folder.best.exists() else state.for_deployment()
    )
    load_weights(state.deployed_model, best)
    detections = validator.detect(state.deployed_model, go_on) or {}
    results = validator.score(detections, steps=0, bootstrap=state.exp.bootstrap)
    weights = (
        f"{best.path.name if best.path else 'the last'}, from step {best.step:,} of {state.timeline.step:,}"
    )
    report(folder.report, state.exp.exp_name, weights, state.exp, validator, detections, results, history)


def report(
    folder: Path,
    title: str,
    weights: str,
    exp: Exp,
    validator: Validator,
    detections: dict[str, list[Detections]],
    results: Results,
    history: History = (),
) -> None:
    """A folder that cannot be written costs a warning, not the scores."""
    if not distributed.is_main():
        return
    sources = {
        name: Evaluated(validator.stores[name].index, detections[name], scores)
        for name, scores in results.sources.items()
    }
    facts = {
        "Weights": weights,
        "Data": ", ".join(sources),
        "Input": "{} × {}".format(*exp.test_size),
        "Least score": f"{exp.test_conf:g}",
        "NMS at IoU": f"{exp.nmsthre:g}",
    }
    try:
        logger.info(f"The report is {write_report(folder, title, sources, history, facts)}")
    except (OSError, UsageError) as error:
        logger.warning(f"The report could not be written: {error}")
