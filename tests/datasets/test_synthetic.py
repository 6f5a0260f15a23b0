from detector.datasets import load_dataset
from detector.datasets.synthetic import SHAPES, draw_shapes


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
