"""Evaluating a checkpoint, an export or a loaded detector."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.errors import SettingError, some_of
from detector.evaluation import write_results
from detector.evaluation.analysis.analyze import DEFAULT_THRESHOLD
from detector.evaluation.candidate import Candidate, load_images
from detector.evaluation.dota import check_dota_destination, write_dota
from detector.evaluation.outcome import Results
from detector.evaluation.results import check_results_destination
from detector.evaluation.validator import Validator
from detector.exp import Exp
from detector.exp.derived import as_given
from detector.inference.detector import Detector
from detector.inference.load import AnyModel
from detector.privacy import short_name
from detector.runtime.session import session
from detector.runtime.watchdog import Watchdog

_MAX_PER_IMAGE_FOR_SERVERS = 100
"""COCO's evaluation server scores no more, and limits the size of a file."""


def evaluate(
    exp: Exp,
    ckpt: AnyModel,
    *,
    split: str = "val",
    results_file: str | Path | None = None,
    dota_dir: str | Path | None = None,
    report_dir: str | Path | None = None,
    hold_out: bool = False,
    names: Sequence[str] | None = None,
    tile: int | None = None,
    overlap: float | None = None,
    tta: bool | None = None,
) -> Results | None:
    """Compute the mAP of a checkpoint, a run, an export or a `Detector`, at the confidence threshold `test_conf`.

    The model's own settings stand in for those that `exp` leaves unset, and `exp` is not changed. `split` is train,
    val, test or all. A folder without a validation split is scored whole, unless the model was trained on it or
    `hold_out` is true: then only on the images that training holds out. `names` are the model's classes in the
    order of its labels, in place of any that it has. `tile`, `overlap` and `tta` are as for calling a `Detector`.

    `results_file` receives the detections in COCO's format, `dota_dir` rotated ones in DOTA's, and `report_dir` the
    report. Images without boxes are background, and give their false positives. But where the detections of a test
    split without boxes can be written, into `report_dir` if there is no other place for them, that is all that is
    done, and it gives None. A model is scored by its own task, or by its boxes alone with `task=boxes`.
    """
    exp = as_given(exp, device=str(ckpt.backend.device) if isinstance(ckpt, Detector) else None)
    watchdog = Watchdog(exp.stall_minutes)
    with session(exp.device, exp.dist_backend, watchdog) as place:
        watchdog.enter("reading the checkpoint and the data")
        candidate = Candidate.open(ckpt, exp, place.device, names, tile=tile, overlap=overlap, tta=tta)
        exp = candidate.exp
        watchdog.minutes = exp.stall_minutes
        if (results_file or dota_dir) and len(exp.sources) > 1:
            raise SettingError("A results file is for one dataset. Choose it with data_dir.")
        everything, sources = load_images(exp, [candidate], split, hold_out)
        labelled = has_boxes(sources)
        if not labelled and split == "test" and report_dir is not None and len(sources) == 1 and not dota_dir:
            results_file = results_file or Path(report_dir, "detections.json")
        if results_file is not None:
            distributed.on_main(partial(check_results_destination, Path(results_file)))
        only_writes = not labelled and split == "test" and bool(results_file or dota_dir)
        candidate = candidate.matched_with(everything, sources)
        detector = candidate.detector
        validator = Validator(exp, sources, detector, split)
        name, store = next(iter(validator.stores.items()))
        if dota_dir is not None:
            distributed.on_main(partial(check_dota_destination, Path(dota_dir), store.index))
        detections = candidate.detect(validator, watchdog)

        if dota_dir is not None:
            distributed.on_main(partial(write_dota, Path(dota_dir), store.index, detections[name]))
            logger.info(f"Wrote {dota_dir}")
        if results_file is not None:
            most = _MAX_PER_IMAGE_FOR_SERVERS if only_writes else None
            distributed.on_main(
                partial(write_results, Path(results_file), store.index, detections[name], most)
            )
            logger.info(f"Wrote {results_file}")
        if only_writes:
            return None
        results = candidate.score(validator, detections, exp.bootstrap)
        candidate.warn_if_trained_on(validator)
        _log_operating_point(results, validator)
        if report_dir is not None and exp.report:
            images = split if validator.is_validation or split != "val" else ", ".join(sources)
            title = f"{detector.path.name} on {images}"
            if detector.options_summary:
                title += f", using {detector.options_summary}"
            validator.report(Path(report_dir), title, short_name(detector.path), detections, results)
        return results


def has_boxes(sources: dict[str, Dataset]) -> bool:
    """Whether there is any ground truth to score against."""
    return any(len(index.boxes) for dataset in sources.values() for index in dataset.splits.values())


def _log_operating_point(results: Results, validator: Validator) -> None:
    if results.confidence is None:
        threshold = f"{DEFAULT_THRESHOLD}, the default"
    else:
        chosen_here = validator.chooses_thresholds
        origin = "the best for F1 here" if chosen_here else "chosen on validation data in training"
        threshold = f"{results.confidence:.2f}, {origin}"
        own = [f"{name} {x:.2f}" for name, x in results.class_confidence.items() if x != results.confidence]
        if own:
            threshold += f" (by class: {some_of(own, 10)})"
    if results.recall is None:
        wrong = Counter({name: count for (_, name), count in results.counts.items()})
        classes = some_of((f"{count:,} {name}" for name, count in wrong.most_common()), 10)
        shown = f"{results.false_positives:,} false positives in {len(validator):,} images"
        shown += f" ({classes})" if wrong else ""
        logger.info("These images have no boxes to find, so there is no AP.")
    else:
        figures = {"precision": results.precision, "recall": results.recall, "F1": results.f1}
        shown = ", ".join(f"{name} {'-' if x is None else f'{x:.3f}'}" for name, x in figures.items())
    logger.info(f"At a confidence threshold of {threshold}: {shown}")
    if len(found := results.found()) > 1:
        worst_first = sorted(found.items(), key=lambda item: item[1][0] / item[1][1])
        listed = (f"{name} {count:,} of {boxes:,}" for name, (count, boxes) in worst_first)
        logger.info(f"Found, the lowest recall first: {some_of(listed, 10)}")
