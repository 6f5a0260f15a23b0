"""Run by test_fetcher.py, in an environment that has torch_xla: the same steps on XLA and on the CPU."""

import sys
from itertools import islice

import torch

from detector.data import DataLoader, Fetcher, InfiniteSampler, TrainDataset, YoloBatchSampler
from detector.datasets import load_dataset
from detector.datasets.images.store import ImageStore
from detector.losses import YOLOXLoss
from detector.models import build_model
from detector.models.yolox import Architecture


def losses(index, device, **options):
    dataset = TrainDataset(ImageStore(index, (64, 64)), (64, 64))
    loader = DataLoader(dataset, YoloBatchSampler(InfiniteSampler(len(index)), 4, False))
    fetcher = Fetcher(loader, device, re_prob=1, re_mode="pixel", **options)
    torch.manual_seed(0)
    model = build_model(Architecture(0.33, 0.0625), len(index.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    before, seen = model.head.obj_preds[0].bias.item(), []
    for batch in islice(fetcher, 3):
        assert batch.images.device.type == batch.targets.device.type == batch.counts.device.type == device
        loss = sum(
            YOLOXLoss()(model(batch.images), batch.targets, batch.counts, model.grid(batch.images)).values()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.detach())
    assert model.head.obj_preds[0].bias.item() != before
    return torch.stack(seen).cpu()


if __name__ == "__main__":
    train = load_dataset(sys.argv[1]).splits["train"]
    on_xla, on_cpu = losses(train, "xla", use_mp_loader=True), losses(train, "cpu")
    torch.testing.assert_close(on_xla[0], on_cpu[0], rtol=1e-3, atol=0)
    torch.testing.assert_close(on_xla, on_cpu, rtol=0.1, atol=0)
