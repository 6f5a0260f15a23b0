import pytest
import torch

from detector.inference.postprocess import Thresholds, postprocess
from detector.models.grid import Grid, activate, encode, with_decoded_boxes


@pytest.mark.parametrize(
    ("multi_label", "expected"), [(False, [(0, 0.72), (1, 0.45)]), (True, [(0, 0.72), (1, 0.54)])]
)
def test_scores_nms_within_classes(multi_label, expected):
    grid = Grid.of((64, 64), (8, 16, 32), torch.device("cpu"))
    box = torch.tensor([10.0, 20, 40, 20])
    probabilities = torch.full((len(grid.anchors), 3), 1e-4)
    probabilities[:4] = torch.tensor([[0.9, 0.8, 0.6], [0.9, 0.7, 0.1], [0.9, 0.1, 0.5], [0.9, 0.99, 0.1]])
    raw = torch.cat([encode(box, grid.anchors), probabilities.logit()], dim=1)
    raw[3, 2] = 1000  # A box of infinite width.
    found, nothing = (
        postprocess(with_decoded_boxes(activate(each), grid.anchors), Thresholds(0.3, 0.65, multi_label))
        for each in (raw, raw - 50)
    )
    assert found.labels.tolist() == [label for label, _ in expected]
    assert found.scores.tolist() == pytest.approx([score for _, score in expected])
    assert found.boxes[0].tolist() == pytest.approx([-10, 10, 30, 30], abs=1e-3)
    assert nothing.boxes.shape == (0, 4)
