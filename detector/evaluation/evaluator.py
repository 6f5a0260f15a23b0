"""Running a detector over a split, shared out among the ranks."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import starmap, takewhile
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from detector import distributed
from detector.data.buckets import evaluation_batches
from detector.data.dataset import EvalDataset, ground_truth
from detector.data.geometry import scaling
from detector.data.loader import torch_loader
from detector.data.prefetcher import DataPrefetcher
from detector.data.samplers import Item
from detector.datasets import ImageStore, Index
from detector.images import Size
from detector.inference.detector import Detector
from detector.inference.torch_backend import TorchBackend
from detector.losses.objective import apply_loss, pad_to_capacity
from detector.models import DetectionModel, Grid
from detector.models.blocks import eval_mode
from detector.standalone import letterbox_ratio
from detector.structures import Batch, Detections, Sample

T = TypeVar("T")

_MAX_LANES = 4
_NO_IMAGE = np.empty((0, 0, 3), np.uint8)


class ValidationLoss:
    """The training loss on validation images, from the outputs that evaluation computes anyway.

    It leaves out the L1 term, which training adds only at the end, so that a run has one curve.
    """

    def __init__(self, loss: nn.Module, model: DetectionModel, size: Size) -> None:
        self._loss, self._model, self._size = loss, model, size
        self._batches: list[tuple[Tensor, int]] = []
        self._one_at_a_time = threading.Lock()  # Batches run side by side, and a custom loss may have state.

    def add(self, index: Index, images: Sequence[int], raw: Any, grid: Grid) -> None:
        """Add the loss of `raw`, the model's output for these images of `index`."""
        ratios = (letterbox_ratio(index.sizes[image].tolist(), self._size) for image in images)
        objects = (index.objects(i).moved(scaling(r, r)) for i, r in zip(images, ratios, strict=True))
        truth = ground_truth(
            [Sample(_NO_IMAGE, each.to_targets(), shapes=each.shapes, task=each.task) for each in objects]
        )
        batch = Batch(torch.empty(0), **{name: rows.to(grid.anchors.device) for name, rows in truth.items()})
        with self._one_at_a_time, eval_mode(self._loss):
            terms = apply_loss(self._loss, self._model, raw, pad_to_capacity(batch), grid)
            self._batches.append((torch.stack([*terms.values()]).sum(), int(truth["counts"].sum())))

    def mean(self) -> float | None:
        """Average over all ranks, if any batch was added.

        A batch's loss is per positive anchor, so it weighs as much as it has boxes.
        """
        mine = [(float(loss), max(boxes, 1)) for loss, boxes in self._batches]
        batches = sorted(batch for shard in distributed.gather(mine) for batch in shard)
        return fmean(*zip(*batches, strict=True)) if batches else None


class Evaluator:
    """Loads this rank's batches of a split, for any number of passes. `options` are those of torch's loader."""

    def __init__(
        self, store: ImageStore, size: Size, batch_size: int, rectangular: bool, options: Mapping[str, Any]
    ) -> None:
        self.store = store
        # Whole batches are dealt out, so that no image is repeated and no result depends on the world size.
        batches = evaluation_batches(store.index.sizes, size, batch_size, rectangular)
        self._batches = batches[distributed.rank() :: distributed.world_size()]
        self._loader = torch_loader(EvalDataset(store, size), self._batches, **options)

    def detect(
        self,
        detector: Detector,
        should_continue: Callable[[int], bool],
        keep: Callable[[Detections], Detections],
        loss: ValidationLoss | None = None,
    ) -> list[Detections] | None:
        """Return every image's detections on every rank.

        `should_continue` hears how many images each batch adds. If it answers False on any rank, all get None.
        `keep` reduces an image's detections as soon as they are made, so that the rest never pile up.

        A detector with tiles or TTA needs more than the loader's letterboxed batches, so it is called as in
        prediction. That adds nothing to `loss`.
        """
        index, device = self.store.index, detector.backend.device
        labels = index.with_classes(detector.classes)

        def run(items: list[Item], batch: Batch | None) -> dict[int, Detections]:
            images, backend = [image for _, image, _ in items], detector.backend
            if batch is None:
                found = self._predict(detector, images)
            else:
                if loss is not None and isinstance(backend, TorchBackend):
                    backend = replace(backend, on_output=partial(loss.add, labels, images))
                sizes = index.sizes[images].tolist()
                found = replace(detector, backend=backend).detect_letterboxed(batch.images, sizes)
            return dict(zip(images, map(keep, found), strict=True))

        is_plain = not (detector.options.tile or detector.options.tta)
        fed_on = device if isinstance(detector.backend, TorchBackend) else torch.device("cpu")
        loaded = DataPrefetcher(self._loader, fed_on) if is_plain else [None] * len(self._batches)
        jobs = takewhile(lambda job: should_continue(len(job[0])), zip(self._batches, loaded, strict=True))
        results = _side_by_side(run, jobs) if device.type == "cpu" else starmap(run, jobs)
        found = {image: each for result in results for image, each in result.items()}
        found = {image: each for shard in distributed.gather(found) for image, each in shard.items()}
        return [found[image] for image in range(len(index))] if len(found) == len(index) else None

    def _predict(self, detector: Detector, images: Sequence[int]) -> list[Detections]:
        """Call the detector as prediction does, on whole images. They may be resized copies of those labelled."""
        sizes = self.store.index.sizes[images].tolist()
        return [*detector.search(map(self.store.read_whole, images), sizes)]


def _side_by_side(work: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> list[T]:
    """Share torch's threads among a few batches at once: small layers, decoding and NMS cannot use them all."""
    threads = torch.get_num_threads()
    lanes = min(threads, _MAX_LANES)
    futures: list[Future[T]] = []
    torch.set_num_threads(threads // lanes)
    try:
        with ThreadPoolExecutor(lanes) as pool:
            for job in jobs:
                futures.append(pool.submit(work, *job))
                if len(futures) > lanes:  # Loading must not run ahead without bound.
                    futures[-lanes - 1].result()
    finally:
        torch.set_num_threads(threads)
    return [future.result() for future in futures]
