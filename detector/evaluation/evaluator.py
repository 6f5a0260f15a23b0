"""Running a model over a split, shared out among the ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from detector import distributed
from detector.data.buckets import evaluation_batches
from detector.data.dataset import EvalDataset
from detector.data.loader import torch_loader
from detector.data.prefetcher import DataPrefetcher
from detector.datasets.image_store import ImageStore
from detector.devices import Precision, autocast
from detector.inference import postprocess
from detector.models import YOLOX
from detector.structures import Detections, Size


@dataclass(frozen=True)
class Evaluator:
    size: Size
    confidence: float
    nms_threshold: float
    batch_size: int
    multi_label: bool = False
    rectangular: bool = False
    precision: Precision = "fp32"
    loader_options: Mapping[str, Any] = field(default_factory=dict)

    @torch.inference_mode()
    def detect(
        self, model: YOLOX, store: ImageStore, go_on: Callable[[int], bool] = lambda images: True
    ) -> list[Detections] | None:
        """The detections of every image, on every rank.

        `go_on` hears how many images each batch adds. If it answers False on any rank, all get None.
        """
        device, sizes = next(model.parameters()).device, store.index.sizes.tolist()
        # Whole batches are dealt out, so that no image is repeated and no result depends on the world size.
        batches = evaluation_batches(store.index.sizes, self.size, self.batch_size, self.rectangular)
        batches = batches[distributed.rank() :: distributed.world_size()]
        options = {**self.loader_options, "persistent_workers": False}
        loader = torch_loader(EvalDataset(store, self.size), batches, **options)

        found: dict[int, Detections] = {}
        for items, batch in zip(batches, DataPrefetcher(loader, device), strict=True):
            if not go_on(len(items)):
                break
            images = [image for _, image, _ in items]
            with autocast(device, self.precision):
                raw = model(model.pixels.convert(batch.images))
            ratios = [min(self.size[0] / sizes[i][0], self.size[1] / sizes[i][1]) for i in images]
            detections = postprocess(
                raw, model.grid(batch.images), ratios, self.confidence, self.nms_threshold, self.multi_label
            )
            found.update(zip(images, detections, strict=True))
        found = {image: each for shard in distributed.gather(found) for image, each in shard.items()}
        return [found[image] for image in range(len(sizes))] if len(found) == len(sizes) else None
