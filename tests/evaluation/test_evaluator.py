import pytest
import torch

from detector.datasets import Index, Record
from detector.evaluation.evaluator import ValidationLoss
from detector.losses import YOLOXLoss
from detector.models import ARCHITECTURES, build_model
from detector.models.grid import Grid


def test_it_is_the_training_loss_on_scaled_labels_weighed_by_boxes():
    records = [
        Record("a.jpg", (128, 128), [[20, 40, 60, 100], [0, 0, 40, 20]], [1, 0]),
        Record("b.jpg", (64, 64), [], []),
    ]
    index = Index.from_records(("cat", "dog"), records)
    grid, loss = Grid.of((64, 64), (8, 16, 32), torch.device("cpu")), YOLOXLoss()
    raw = torch.randn(2, 1, len(grid.anchors), 7, generator=torch.Generator().manual_seed(0))
    measured = ValidationLoss(loss, build_model(ARCHITECTURES["nano"]), (64, 64))
    measured.add(index, [0], raw[0], grid)
    measured.add(index, [1], raw[1], grid)

    targets = torch.tensor([[[1.0, 20, 35, 20, 30], [0, 10, 5, 20, 10]]])
    labelled = sum(loss(raw[0], targets, torch.tensor([2]), grid).values())
    empty = torch.nn.functional.softplus(raw[1][..., 4]).sum()
    assert measured.mean() == pytest.approx(float(2 * labelled + empty) / 3)
    assert loss.training
