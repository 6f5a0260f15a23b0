import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.checkpoint import load_checkpoint
from detector.datasets.holdout import _dealt
from detector.errors import DataError, SettingError
from detector.exp import Exp
from detector.exp.data import load_sources
from tests.datasets.footage import clip, photo, yolo
from tests.engine.runs import signal_at
from tests.messages import assert_told


def sides(exp):
    [dataset] = load_sources(exp, ["train", "val"]).values()
    return [set(dataset.splits[split].names) for split in ("train", "val")]


def footage(folder, clips, photos=0):
    images = {
        f"{name}_frame_{i}.jpg": x for n, name in enumerate(clips) for i, x in enumerate(clip(n, clips[name]))
    }
    return yolo(folder, images | {f"photo{chr(97 + i)}.jpg": photo(100 + i) for i in range(photos)})


def test_every_image_is_validated_once_and_with_its_whole_clip(tmp_path):
    data = footage(tmp_path, {"a": 24, "b": 6, "c": 5}, photos=9)
    folds = [sides(Exp().update(data_dir=data, fold=f"{number}/3")) for number in (1, 2, 3)]
    assert [len(val) for _, val in folds] == [24, 10, 10]
    assert set(Counter(name for _, val in folds for name in val).values()) == {1}
    for train, val in folds:
        assert len(train) + len(val) == 44
        assert {name.split("_")[0] for name in train}.isdisjoint(name.split("_")[0] for name in val)


@given(st.lists(st.sampled_from([0, 1, 1, 1, 2, 9, 60]), min_size=9, max_size=400), st.integers(2, 9))
def test_folds_are_as_even_as_their_groups_allow(sizes, count):
    sizes = np.array([*sizes, *[1] * count], float)
    filled = np.bincount(_dealt(sizes, count), sizes)
    assert len(filled) == count
    assert filled.min() > 0
    assert np.ptp(filled) <= 2 * sizes.max()


def test_a_new_image_moves_few_others():
    before, after = _dealt(np.ones(1000), 5), np.delete(_dealt(np.ones(1001), 5), 123)
    assert (before != after).sum() <= 4


def test_too_few_groups_are_refused_at_the_first_fold_but_not_in_extra_data(tmp_path, shapes):
    few = footage(tmp_path, {"a": 4, "b": 4})
    with pytest.raises(DataError, match="too few groups"):
        sides(Exp().update(data_dir=few, fold="1/3"))
    folds = [sides(Exp().update(data_dir=shapes, extra_data=few, fold=(number, 3))) for number in (1, 2, 3)]
    assert sum(len(val) for _, val in folds) == 22 + 10 + 8


def test_the_folds_of_a_custom_get_data(shapes):
    class Fewer(Exp):
        def get_data(self, folder, splits):
            dataset = super().get_data(folder, splits)
            dataset.splits["train"] = dataset.splits["train"].select(range(5))
            return dataset

    assert [*map(len, sides(Fewer().update(data_dir=shapes, fold="2/3")))] == [10, 5]


@pytest.mark.parametrize("fold", ["0/5", "6/5", "1/1", "2", "0.4", "a/b", "1/2/3", "1/99999999999"])
def test_what_is_no_fold_is_refused(fold):
    with pytest.raises(SettingError, match="fold is"):
        Exp().update(fold=fold)


def test_a_run_keeps_its_fold_in_resuming_eval_and_review(cli, run, renamed_shapes, tmp_path):
    assert cli(*run.words("fold=2/4 max_epoch=1", signal_at(2))).returncode == 143
    refused = cli(*run.words("fold=1/2 max_epoch=1 --resume", "pass"))
    assert refused.returncode == 2
    assert_told(refused.stderr, "cannot be resumed", "fold")
    assert cli(*run.words("max_epoch=1 --resume", "pass")).returncode == 0
    last = run.folder / "latest_ckpt.pth"
    lineage = load_checkpoint(last).lineage
    assert len(lineage.trained) == 24
    assert len(lineage.validated - lineage.trained) == 8

    moved = f"data_dir={shutil.copytree(run.data, tmp_path / 'moved')}"
    for words in (("eval", "-c", last), ("review", "-c", last), ("eval", "-c", last, moved)):
        assert_told(cli(*words, "report=false").stderr, "fold 2 of 4: 8 images")
    assert_told(cli("eval", "-c", last, f"data_dir={renamed_shapes}", "report=false").stderr, "its val split")

    refused = cli("train", "-c", last, "fold=1/4", f"output_dir={tmp_path}")
    assert refused.returncode == 2
    assert "was trained on all" in refused.stderr
