"""Scoring a detector on each of an experiment's datasets."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from detector import distributed
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.datasets import Dataset, ImageStore, Index
from detector.datasets.images.depth import Depths
from detector.errors import DataError, UsageError
from detector.evaluation import Scores, explain_zero_ap, score, warn_about_cap
from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.analysis.operating_point import best_thresholds, operating_point
from detector.evaluation.analysis.unseen import without_near_duplicates
from detector.evaluation.classes import respelled
from detector.evaluation.evaluator import Evaluator, ValidationLoss
from detector.evaluation.outcome import Results
from detector.evaluation.report import Evaluated, History, write_report
from detector.evaluation.results import ScoredDetections, most_per_image, scorable
from detector.evaluation.scores import (
    MAX_DETECTIONS,
    NEARLY_ZERO,
    box_cap,
    cap_for,
    check_bootstrap,
    describe_split,
    folder_names,
    warn_about_split,
)
from detector.exp import Exp
from detector.exp.settings import is_given
from detector.inference.detector import Detector
from detector.runtime.workers import validation_options
from detector.standalone import PixelRange, one_class_each
from detector.structures import Detections
from detector.text import as_typed


def detection_cap(exp: Exp, indexes: Iterable[Index]) -> int:
    """Return how many detections of a class count in an image: as many as were asked for, or as the labels need."""
    # A model's own cap is below the default only if its run asked for that.
    is_chosen = is_given(exp, "max_detections") or exp.max_detections < MAX_DETECTIONS
    if is_chosen:
        return exp.max_detections
    return cap_for(indexes, exp.max_detections if exp.max_detections > MAX_DETECTIONS else None)


def _refuse_other_depths(indexes: dict[str, Index], pixel_range: PixelRange) -> None:
    for name, index in indexes.items():
        if (depths := Depths.measure([index])).is_hidden_by(pixel_range):
            raise DataError(
                f"The images to score in {name} are not of the training images' depth: most show little or nothing "
                f"at pixel_range={as_typed(pixel_range)}. Convert them, give their own range, "
                f"pixel_range={as_typed(depths.choose())}, or scale every image apart, with pixel_range=each."
            )


class Validator:
    """Runs detectors that have the options of `detector` on one split, and scores them.

    Detections of a class that a dataset lacks do not count there. A confidence threshold is chosen only if every
    image is validation data. Unless `quiet`, it logs which images these are, and what makes their scores unreliable.
    """

    def __init__(
        self,
        exp: Exp,
        sources: dict[str, Dataset],
        detector: Detector,
        split: str = "val",
        quiet: bool = False,
    ) -> None:
        check_bootstrap(exp.bootstrap)
        self._exp, self._options, size = exp, detector.options, detector.size
        self._info = detector.info
        self._voc = {name for name, dataset in sources.items() if "voc" in dataset.layout.lower()}
        folders = [folder for dataset in sources.values() for folder in dataset.parts or [dataset]]
        self.is_validation = all(folder.scored_split(split) == "val" for folder in folders)
        self.description = "; ".join(describe_split(*source, split) for source in sources.items())
        """Which images are scored, in words."""
        indexes = {
            name: replace(
                dataset.splits[dataset.scored_split(split)], pixel_range=detector.options.pixel_range
            )
            for name, dataset in sources.items()
        }
        if detector.options.pixel_range != "each" and not is_given(exp, "pixel_range"):
            distributed.on_main(lambda: _refuse_other_depths(indexes, detector.options.pixel_range))
        self._near_duplicates = {name: dataset.near_duplicates for name, dataset in sources.items()}
        self._roots = {name: dataset.root.absolute() for name, dataset in sources.items()}
        self._cap = detection_cap(exp, indexes.values())
        self.chooses_thresholds = self.is_validation and any(len(index.boxes) for index in indexes.values())
        self.stores = {
            name: ImageStore(index, size, exp.cache, fitted=True, antialias=detector.options.antialias)
            for name, index in indexes.items()
        }
        batch_bytes = exp.eval_batch_size * 3 * size[0] * size[1]
        at_once = exp.eval_batch_size * distributed.world_size()
        batches = [math.ceil(len(index) / at_once) for index in indexes.values()]
        options = validation_options(
            detector.backend.device, exp.data_num_workers, exp.worker_start_method, batch_bytes, batches
        )
        self._evaluators = dict(
            zip(indexes, map(self._evaluator, self.stores.values(), options), strict=True)
        )
        if quiet:
            return
        logger.info(f"Scoring on {self.description}")
        for name, store in self.stores.items():
            warn_about_split(store.index, " + ".join(folder_names(name, sources[name])))
            warn_about_cap(store.index, self._cap)

    def __len__(self) -> int:
        return sum(len(store.index) for store in self.stores.values())

    def sanity_check(self, detector: Detector) -> None:
        """Evaluate one batch of each dataset, so that validation cannot first fail hours into a run."""
        for name, store in self.stores.items():
            few = store.index.select(range(min(len(store.index), self._exp.eval_batch_size)))
            evaluator = self._evaluator(ImageStore(few, detector.size), {})
            found = evaluator.detect(detector, lambda images: True, self._keeper(name, detector)) or []
            score(few, found, scorer=self._exp.scorer, max_detections=self._cap, voc=name in self._voc)

    def detect(
        self, detector: Detector, should_continue: Callable[[int], bool], loss: ValidationLoss | None = None
    ) -> dict[str, list[Detections]] | None:
        """Return each dataset's detections, labelled with its own classes; or None if that was broken off."""
        detections, built_in = {}, detector.backend.built_in
        # An object's second-best class raises AP, so it is scored wherever the backend gives it.
        gives_all = built_in is None or built_in.agnostic is not None
        agnostic = bool(detector.options.agnostic) if gives_all else None
        for name, evaluator in self._evaluators.items():
            scored = detector.with_options(clip=self._clips(name), agnostic=agnostic)
            if (
                found := evaluator.detect(scored, should_continue, self._keeper(name, detector), loss)
            ) is None:
                return None
            detections[name] = found
        return detections

    def score(
        self,
        detections: dict[str, list[Detections]],
        explain: bool = True,
        steps: int | None = None,
        bootstrap: int = 0,
        pretrained: bool = False,
        validated: float | None = None,
    ) -> Results:
        """Score on rank 0, for every rank.

        With `explain`, the AP without near-duplicates is added, and an AP of about 0 gets its causes, which fit a run
        of so many `steps` from `pretrained` weights or from scratch. `validated` is the model's confidence
        threshold, for a split that may not choose one.
        """

        def scores(name: str) -> Scores:
            index, found, exp, voc = self.stores[name].index, detections[name], self._exp, name in self._voc
            result = score(
                index,
                found,
                scorer=exp.scorer,
                max_detections=self._cap,
                voc=voc,
                bootstrap=bootstrap,
            )
            if not explain:
                return result
            if len(index.boxes) and result.ap < NEARLY_ZERO:
                causes = explain_zero_ap(
                    index, found, confidence=self._options.confidence, steps=steps, pretrained=pretrained
                )
                logger.warning(f"AP on {name} is about 0. The likeliest causes:\n- " + "\n- ".join(causes))
            rest = without_near_duplicates(
                index,
                found,
                self._near_duplicates[name],
                lambda *part: score(*part, scorer=exp.scorer, max_detections=result.max_detections).ap,
            )
            return replace(result, without_near_duplicates=rest)

        def results() -> Results:
            sources = {name: scores(name) for name in detections}
            analyses = [
                Analysis(self.stores[name].index, found, self._cap) for name, found in detections.items()
            ]
            classes, confidence, by_class = self._info.classes, validated, self._info.by_class
            if self.chooses_thresholds:
                confidence, by_class = best_thresholds(analyses, classes)
            thresholds: dict[str, float] = {}
            if by_class and confidence is not None:
                for analysis in analyses:
                    names = respelled(classes, analysis.index.classes)
                    thresholds.update(zip(names, by_class["confidence"], strict=True))
            return Results(sources, by_class, **vars(operating_point(analyses, confidence, thresholds)))

        return distributed.on_main(results)

    def report(
        self,
        folder: Path,
        title: str,
        weights: str,
        detections: dict[str, list[Detections]],
        results: Results,
        history: History = (),
    ) -> None:
        """Write the HTML report on rank 0. A folder that cannot be written costs a warning, not the scores."""
        if not distributed.is_main():
            return
        sources = {
            name: Evaluated(
                self.stores[name].index,
                detections[name],
                s,
                self.chooses_thresholds,
                results.confidence,
                results.class_confidence,
                self._roots[name],
            )
            for name, s in results.sources.items()
        }
        facts = {
            "Weights": weights,
            "Data": self.description,
            "Input": "{} × {}".format(*self._options.size),
            "Confidence threshold": f"{self._options.confidence:g}",
            "NMS at IoU": f"{self._options.nms:g}",
        }
        for name, scores in results.sources.items():
            if scores.without_near_duplicates:
                facts[f"Near-duplicates in {name}"] = str(scores.without_near_duplicates)
        try:
            logger.info(f"The report is {write_report(folder, title, sources, history, facts)}")
        except (OSError, UsageError) as error:
            logger.warning(f"The report could not be written: {error}")

    def _clips(self, name: str) -> bool:
        """Whether boxes are clipped as prediction clips them, and not left as they are for published AP."""
        is_published = self._exp.recipe == "yolox" or self.stores[name].index.classes == COCO_CLASSES
        return not is_published if self._exp.clip_boxes is None else self._exp.clip_boxes

    def _evaluator(self, store: ImageStore, options: dict[str, Any]) -> Evaluator:
        return Evaluator(store, self._options.size, self._exp.eval_batch_size, self._exp.rect_eval, options)

    def _keeper(self, name: str, detector: Detector) -> Callable[[Detections], Detections]:
        """Return a function that marks the detections that are deployed, and gives them a dataset's labels.

        Keypoints take its order too. It drops those that scoring cannot use.
        """
        index, options = self.stores[name].index, detector.options
        classes, cap = index.classes, box_cap(index.task, self._cap)
        own = {each: label for label, each in enumerate(classes)}
        to_own = np.array([own.get(each, -1) for each in respelled(detector.classes, classes)])

        def keep(found: Detections) -> Detections:
            deployed = np.full(len(found), options.agnostic is not None)
            if options.agnostic is None:
                best = found[: most_per_image(cap)]
                deployed[one_class_each(best.to_found(), options)] = True
            fields: dict[str, Any] = vars(found) | {"labels": to_own[found.labels], "classes": ()}
            if index.skeleton and found.skeleton:
                places = index.skeleton.places_in(found.skeleton.names)
                fields |= {"keypoints": found.shapes[:, places], "skeleton": index.skeleton}
            found = ScoredDetections(**fields, deployed=deployed)
            return scorable(found[found.labels >= 0], cap, name not in self._voc)

        return keep
