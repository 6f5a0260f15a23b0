import pickle
import subprocess
import sys

import numpy as np
import pytest

from detector.datasets import Index, Record


@pytest.fixture
def index():
    records = [
        Record("x/a.jpg", (80, 100), [[-5, 10, 50, 90], [1, 2, 3, 4]], [0, 1], 2**70, crowd=[False, True]),
        Record("x/é.jpg", (10, 10), image_id="007"),
        Record("x/c.jpg", (20, 30), [[1, 1, 5, 6]], [1], 7, difficult=[True], areas=[9]),
    ]
    return Index.from_records(["cat", "dog"], records, category_ids=[3, 8])


def test_targets_are_clipped_and_leave_out_crowds_but_not_difficult_boxes(index):
    boxes, labels = index.targets(0)
    assert boxes.tolist() == [[0, 10, 50, 80]]
    assert labels.tolist() == [0]
    assert boxes.dtype == np.float32
    assert labels.dtype == np.int64
    assert index.targets(1)[0].shape == (0, 4)
    assert index.targets(2)[1].tolist() == [1]
    assert index.boxes[0].tolist() == [-5, 10, 50, 90]


def test_ids_keep_their_type_and_areas_their_stated_value(index):
    copy = pickle.loads(pickle.dumps(index))
    assert [copy.image_id(i) for i in range(3)] == [2**70, "007", 7]
    assert copy.areas.tolist() == [55 * 80, 4, 9]


@pytest.mark.parametrize("indices", [[2, 0, 2], [], np.array([False, True, True])])
def test_selected_images_keep_their_own_boxes(index, indices):
    chosen = index.select(indices)
    positions = np.arange(3)[indices]
    assert len(chosen) == len(positions)
    for new, old in enumerate(positions):
        assert chosen.path(new) == index.path(old)
        assert chosen.image_id(new) == index.image_id(old)
        assert chosen.boxes[chosen.rows(new)].tolist() == index.boxes[index.rows(old)].tolist()


def test_relabelling_goes_by_name(index):
    other = index.with_classes(["bird", "dog"])
    assert other.category_ids == (9, 8)
    assert other.labels.tolist() == [1, 1]
    assert other.offsets.tolist() == [0, 1, 1, 2]


def test_the_fingerprint_follows_the_content_and_not_the_folder():
    def fingerprint(path="x/a.jpg", size=(9, 9), box=(1, 1, 2, 2), label=0, classes="ab"):
        return Index.from_records(classes, [Record(path, size, [box], [label])]).fingerprint()

    assert fingerprint() == fingerprint(path="elsewhere/a.jpg")
    changes = [
        {},
        {"path": "x/b.jpg"},
        {"size": (9, 8)},
        {"box": (1, 1, 2, 3)},
        {"label": 1},
        {"classes": "ac"},
    ]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


def test_the_data_commands_do_not_import_torch():
    code = "import sys, detector.cli.check, detector.cli.convert; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
