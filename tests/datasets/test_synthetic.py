import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.synthetic import SHAPES, draw_shapes
from detector.datasets.tasks import allowed_tasks


def test_drawn_data_is_clean_varied_and_follows_its_seed(tmp_path):
    first, again, other = (
        load_dataset(draw_shapes(tmp_path / name, train=20, val=4, size=96, seed=seed), task="all")
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    train = first.splits["train"]
    assert first.problems == ()
    assert len(train) == 20
    assert len(first.splits["val"]) == 4
    assert set(train.labels) == set(range(len(SHAPES)))
    assert len(set(train.sizes[:, 0])) > 5
    assert again.splits["train"].fingerprint() == train.fingerprint() != other.splits["train"].fingerprint()


def test_outlines_and_keypoints_lie_on_the_shapes(shapes):
    dataset = load_dataset(shapes, task="all")
    index = dataset.splits["train"]
    top, left, right = index.keypoints[..., :2].transpose(1, 2, 0)
    assert allowed_tasks([index]) == ["boxes", "rotated", "keypoints", "masks"]
    assert index.outlines.bounds() == pytest.approx(index.boxes)
    assert index.skeleton.flips == (0, 2, 1)
    assert ((left[0] < top[0]) & (top[0] < right[0]) & (top[1] < left[1])).all()


def test_elongated_shapes_lie_at_all_angles(tmp_path):
    index = load_dataset(
        draw_shapes(tmp_path, train=20, val=0, size=64, elongated=True), task="rotated"
    ).splits["train"]
    _, _, width, height, angle = index.task.shapes(index, slice(None)).T
    assert (width > 1.5 * height).all()
    assert np.histogram(angle, 4, (-np.pi / 2, np.pi / 2))[0].all()
