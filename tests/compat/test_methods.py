"""Our experiments' own methods, in a file that is written for YOLOX."""

import pickle
import sys

import pytest

from detector.compat import load_experiment
from detector.compat.stock.exp import OUR_METHODS
from detector.errors import SettingError
from tests.compat.conftest import MACHINE
from tests.messages import assert_told

HEAD = "from pathlib import Path\nfrom detector.reporting.callbacks import Callback"
CUSTOM = """
    def get_loss(self):
        self.loss = super().get_loss()
        self.loss.register_forward_hook(lambda _, inputs, terms: terms | {"extra": 0 * terms["obj"] + self.batch_size})
        return self.loss

    def get_transform(self):
        def note(sample, rng):
            Path("seen").write_text(f"{self.batch_size} {yolox.__name__}")
            return sample
        return note

    def get_callbacks(self):
        exp = self
        class Note(Callback):
            def on_metrics(self, row):
                Path("heard").write_text(f"{row['step']} {type(exp.loss).__name__}")
        return [Note()]
"""


def test_its_loss_transform_and_callbacks_take_part_in_a_run(written, datadir, trained, tmp_path):
    run = trained(written(CUSTOM, HEAD), "max_epoch=1")
    assert {row["extra_loss"] for row in run.rows("loss")} == {4}
    assert (tmp_path / "seen").read_text() == "4 yolox"
    assert (tmp_path / "heard").read_text() == "6 YOLOXLoss"


def test_its_transform_reaches_a_worker_that_has_no_stand_ins_yet(written, tmp_path):
    finders = list(sys.meta_path)
    sent = pickle.dumps(load_experiment(written(CUSTOM, HEAD), batch_size=3).get_transform())
    sys.meta_path[:] = finders
    for name in [name for name in sys.modules if name.startswith(("yolox", "tiny_base"))]:
        del sys.modules[name]
    pickle.loads(sent)(None, None)
    assert (tmp_path / "seen").read_text() == "3 yolox"


@pytest.mark.parametrize("name", OUR_METHODS)
def test_no_method_is_ignored(written, datadir, name):
    exp = load_experiment(written(f"def {name}(self, *arguments): return 'its own'"))
    assert getattr(exp, name)(datadir, ["val"]) == "its own"


def test_its_get_data_builds_on_ours_and_is_recorded(written, datadir, trained):
    body = """
        def get_data(self, folder, splits):
            data = super().get_data(folder, splits)
            return replace(data, splits=data.splits | {"train": data.splits["train"].select(range(8))})
    """
    run = trained(written(body, "from dataclasses import replace"), "max_epoch=1")
    assert run.checkpoint()["step"] == 2
    assert run.settings()["custom_data"]


def test_a_helper_of_its_yolox_hooks_is_left_to_them(written):
    body = """
        def get_transform(self, train): return yolox.data.TrainTransform()
        def get_dataset(self): return yolox.data.COCODataset(preproc=self.get_transform(True))
    """
    assert load_experiment(written(body)).get_transform() is None
    with pytest.raises(SettingError, match=r"mine\.py.*'train'"):
        load_experiment(written("def get_transform(self, train): ...")).get_transform()


def test_a_missing_return_is_named(written, datadir, cli):
    result = cli("train", "-f", written("def get_loss(self): super().get_loss()"), "-b", 4, *MACHINE)
    assert result.returncode == 2
    assert_told(result.stderr, "get_loss", "return")
