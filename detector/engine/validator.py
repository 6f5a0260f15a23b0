"""Scoring a model on each of an experiment's data sets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.datasets.images.store import ImageStore
from detector.engine.model import lay_out
from detector.evaluation import Scores, explain_zero_ap, score, warn_about_cap
from detector.evaluation.evaluator import Evaluator
from detector.evaluation.loss import ValidationLoss
from detector.evaluation.scores import NEARLY_ZERO
from detector.exp import Exp
from detector.inference.backends import Network, TorchNetwork
from detector.inference.postprocess import Thresholds
from detector.models import YOLOX
from detector.runtime.workers import loader_options
from detector.structures import Detections


@dataclass(frozen=True)
class Results:
    """The scores of each source. With several, the overall figures are the means of theirs."""

    sources: dict[str, Scores]

    @property
    def ap(self) -> float:
        return max(self._mean(0), 0)

    @property
    def ap50(self) -> float:
        return max(self._mean(1), 0)

    def to_json(self) -> dict[str, Any]:
        each = {name: scores.to_json() for name, scores in self.sources.items()}
        if len(each) == 1:
            return next(iter(each.values()))
        per_class: dict[str, list[float]] = {}
        for scores in self.sources.values():
            for name, ap in scores.per_class.items():
                per_class.setdefault(name, []).extend([] if ap is None else [ap])
        means = {name: fmean(aps) if aps else None for name, aps in per_class.items()}
        return {"stats": [self._mean(metric) for metric in range(12)], "per_class": means, "sources": each}

    def table(self) -> str:
        named = len(self.sources) > 1
        return "\n\n".join(f"{name}\n" * named + scores.table() for name, scores in self.sources.items())

    def _mean(self, metric: int) -> float:
        defined = [scores.stats[metric] for scores in self.sources.values() if scores.stats[metric] >= 0]
        return fmean(defined) if defined else -1.0


class Validator:
    """`classes` are the model's. Its detections of a class that a source lacks do not count there."""

    def __init__(
        self,
        exp: Exp,
        sources: dict[str, Dataset],
        classes: Sequence[str],
        device: torch.device,
        *,
        split: str = "val",
    ) -> None:
        self._exp, self._classes = exp, tuple(classes)
        self._voc = {name for name, dataset in sources.items() if "voc" in dataset.layout.lower()}
        self.stores = {
            name: ImageStore(dataset.splits[split], exp.test_size, exp.cache)
            for name, dataset in sources.items()
        }
        self._evaluator = Evaluator(
            exp.test_size,
            Thresholds(exp.test_conf, exp.nmsthre, bool(exp.multi_label)),
            exp.eval_batch_size,
            exp.rect_eval,
            loader_options(device, exp.data_num_workers, exp.worker_start_method),
        )
        for store in self.stores.values():
            warn_about_cap(store.index, exp.max_detections)

    def __len__(self) -> int:
        return sum(len(store.index) for store in self.stores.values())

    def sanity_check(self, model: YOLOX) -> None:
        """Evaluate one batch of each source, so that evaluation cannot first fail hours into a run."""
        for name, store in self.stores.items():
            few = store.index.select(range(min(len(store.index), self._exp.eval_batch_size)))
            found = self._evaluator.detect(self._deployed(model), ImageStore(few, self._exp.test_size)) or []
            score(few, list(self._relabelled(found, name)), scorer=self._exp.scorer, voc=name in self._voc)

    def detect(
        self, model: YOLOX | Network, go_on: Callable[[int], bool], loss: ValidationLoss | None = None
    ) -> dict[str, list[Detections]] | None:
        """Each source's detections, labelled with its own classes; None if `go_on` broke it off."""
        deployed, detections = self._deployed(model), {}
        for name, store in self.stores.items():
            observe = partial(loss.add, store.index.with_classes(self._classes)) if loss else None
            if (found := self._evaluator.detect(deployed, store, go_on, observe)) is None:
                return None
            detections[name] = list(self._relabelled(found, name))
        return detections

    def score(
        self, detections: dict[str, list[Detections]], steps: int | None = None, bootstrap: int = 0
    ) -> Results:
        """Scored on rank 0, for every rank. Unless `steps` is 0, an AP of about 0 is explained."""

        def scores(name: str) -> Scores:
            index, exp = self.stores[name].index, self._exp
            result = score(
                index,
                detections[name],
                scorer=exp.scorer,
                max_detections=exp.max_detections,
                voc=name in self._voc,
                bootstrap=bootstrap,
            )
            if result.ap < NEARLY_ZERO and steps != 0:
                causes = explain_zero_ap(index, detections[name], confidence=exp.test_conf, steps=steps)
                logger.warning(f"AP on {name} is about 0. The likeliest causes:\n- " + "\n- ".join(causes))
            return result

        return distributed.on_main(lambda: Results({name: scores(name) for name in detections}))

    def _deployed(self, model: YOLOX | Network) -> Network:
        """A model in training is scored as a fused fp32 copy."""
        return TorchNetwork(lay_out(model.fused(), self._exp)) if isinstance(model, YOLOX) else model

    def _relabelled(self, detections: list[Detections], source: str) -> Iterator[Detections]:
        own = self.stores[source].index.classes
        if own == self._classes:
            yield from detections
            return
        to_own = np.array([own.index(name) if name in own else -1 for name in self._classes])
        for found in detections:
            labels = to_own[found.labels]
            yield Detections(found.boxes[labels >= 0], found.scores[labels >= 0], labels[labels >= 0])
