"""Running a model over a split, shared out among the ranks."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap, takewhile
from typing import Any, TypeVar

import torch

from detector import distributed
from detector.data.buckets import evaluation_batches
from detector.data.dataset import EvalDataset
from detector.data.loader import torch_loader
from detector.data.prefetcher import DataPrefetcher
from detector.data.samplers import Item
from detector.datasets.images.store import ImageStore
from detector.inference.backends import Network, TorchNetwork
from detector.inference.postprocess import Thresholds
from detector.models.grid import Grid
from detector.structures import Batch, Detections, Size

T = TypeVar("T")
Observe = Callable[[list[int], list[float], torch.Tensor, Grid], None]
"""Takes a batch's images, the ratio by which each was scaled, the raw output and its grid."""

_MOST_LANES = 4


@dataclass(frozen=True)
class Evaluator:
    size: Size
    thresholds: Thresholds
    batch_size: int
    rectangular: bool = False
    loader_options: Mapping[str, Any] = field(default_factory=dict)

    def detect(
        self,
        network: Network,
        store: ImageStore,
        go_on: Callable[[int], bool] = lambda images: True,
        observe: Observe | None = None,
    ) -> list[Detections] | None:
        """The detections of every image, on every rank.

        `go_on` hears how many images each batch adds. If it answers False on any rank, all get None.
        `observe` sees each batch's raw output, which only a PyTorch model has.
        """
        device, sizes = network.device, store.index.sizes.tolist()
        # Whole batches are dealt out, so that no image is repeated and no result depends on the world size.
        batches = evaluation_batches(store.index.sizes, self.size, self.batch_size, self.rectangular)
        batches = batches[distributed.rank() :: distributed.world_size()]
        options = {**self.loader_options, "persistent_workers": False}
        loader = torch_loader(EvalDataset(store, self.size), batches, **options)

        def run(items: list[Item], batch: Batch) -> dict[int, Detections]:
            images = [image for _, image, _ in items]
            ratios = [min(self.size[0] / sizes[i][0], self.size[1] / sizes[i][1]) for i in images]
            if observe is not None and isinstance(network, TorchNetwork):
                found = network.detect(
                    batch.images, ratios, self.thresholds, partial(observe, images, ratios)
                )
            else:
                found = network.detect(batch.images, ratios, self.thresholds)
            return dict(zip(images, found, strict=True))

        jobs = takewhile(
            lambda job: go_on(len(job[0])), zip(batches, DataPrefetcher(loader, device), strict=True)
        )
        results = _side_by_side(run, jobs) if device.type == "cpu" else starmap(run, jobs)
        found = {image: each for result in results for image, each in result.items()}
        found = {image: each for shard in distributed.gather(found) for image, each in shard.items()}
        return [found[image] for image in range(len(sizes))] if len(found) == len(sizes) else None


def _side_by_side(work: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> list[T]:
    """Share torch's threads among a few batches at once: small layers, decoding and NMS cannot use them all."""
    threads = torch.get_num_threads()
    lanes = min(threads, _MOST_LANES)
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
