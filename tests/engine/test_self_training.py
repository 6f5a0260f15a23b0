import json
import shutil
from contextlib import chdir
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from detector.checkpoint import load_checkpoint, save_checkpoint
from detector.checkpoint.info import Lineage
from detector.cli import main
from detector.datasets import load_dataset
from detector.datasets.images.digests import digest_of, image_digests
from detector.datasets.photos import find_photos
from detector.engine.self_training import SelfTraining
from detector.engine.trainer import Trainer
from detector.exp import Nano
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.objects import Objects
from detector.tasks import Masks
from tests.engine.fitted import fitted_run
from tests.engine.runs import Run, in_loss, signal_at
from tests.inference.samples import CLASSES, SETTINGS, picture, write_picture
from tests.processes import Command

TAUGHT = "unlabelled=photos teacher=teacher"
BRIEF = (
    "batch_size=4 val_fraction=0.3 no_aug_epochs=1 random_size=2,2 optimizer_type=sgd test_conf=0.2 "
    "checkpoint_epochs=9 eval_interval=9"
)


def held_out(root):
    return frozenset(image_digests(load_dataset(root / "data", val_fraction=0.3).splits["val"]))


def change_teacher(root, **changes):
    teacher = load_checkpoint(root / "teacher")
    save_checkpoint(replace(teacher, **changes), teacher.path)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A teacher, data whose labels are its best detections, of which some are held out, and six photos."""
    root = tmp_path_factory.mktemp("self_training")
    fitted_run(root).folder.rename(root / "teacher")
    (root / "data/annotations/instances_val.json").rename(root / "data/annotations/instances_train.json")
    (root / "data/val").rename(root / "data/train")
    labels = json.loads((file := root / "data/annotations/instances_train.json").read_text())
    kept = [box for box in labels["annotations"] if box["image_id"] < 10]
    file.write_text(json.dumps(labels | {"images": labels["images"][:10], "annotations": kept}))
    for seed in range(6):
        write_picture(root / f"photos/{seed}.jpg", 100 + seed)
    change_teacher(root, lineage=Lineage(trained=frozenset({min(held_out(root)), "faraway0"})))
    return root


@pytest.fixture(scope="module")
def taught(template, tmp_path_factory):
    """A finished run with the teacher."""
    run = Student(template / "data", tmp_path_factory.mktemp("taught"))
    with chdir(template), pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, run.words(TAUGHT))])
    return run


@pytest.fixture
def root(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "root"))
    return tmp_path / "root"


class Student(Run):
    def words(self, settings="", exp=None):
        data = "sources=data,more" if "source_weights" in settings else ""
        return super().words(f"{BRIEF} {data} {settings}", exp)


@pytest.fixture
def run(root):
    return Student(root / "data", root)


@pytest.fixture
def other_run(root):
    return Student(root / "data", root, "other")


@pytest.fixture
def steps(monkeypatch):
    """The batches of every step that is taken in this process."""
    seen, train_on = [], Trainer._train_on
    monkeypatch.setattr(
        Trainer, "_train_on", lambda self, batches: (seen.append(batches), train_on(self, batches))
    )
    return seen


def test_each_step_has_its_usual_batch_and_one_of_photos(run, other_run, cli, root, steps):
    assert cli(*other_run.words()).returncode == 0
    plain = [batch for [batch] in steps]
    steps.clear()
    assert cli(*run.words(TAUGHT)).returncode == 0
    labelled, photos = zip(*steps, strict=True)
    torch.testing.assert_close([[*each] for each in labelled], [[*each] for each in plain], rtol=0, atol=0)
    assert {file for batch in photos for file in batch.files} == {*map(str, (root / "photos").iterdir())}
    assert all(batch.certainty.shape == batch.targets.shape[:2] for batch in photos)
    assert [batch.final_phase for batch in photos] == [batch.final_phase for batch in plain]
    weights = (each.checkpoint()["model"]["head.obj_preds.0.weight"] for each in (run, other_run))
    assert not torch.equal(*weights)


def test_resuming_is_exact_without_the_teacher_and_with_the_photos_moved(run, taught, cli, root):
    assert cli(*run.words(TAUGHT, signal_at(3))).returncode == 143
    shutil.rmtree(root / "teacher")
    (root / "photos").rename(root / "moved")
    (root / "moved/0.jpg").rename(root / "kept.jpg")
    write_picture(root / "moved/0.jpg", 200)
    for settings, cause in {
        "": "not a folder",
        "unlabelled=moved": "1 are no longer",
        "unlabelled=none": "begun with unlabelled",
    }.items():
        refused = cli(*run.words(f"{settings} --resume", signal_at(0)))
        assert refused.returncode == 2
        assert cause in refused.stderr
    (root / "kept.jpg").rename(root / "moved/renamed.jpg")
    assert cli(*run.words("unlabelled=moved --resume", signal_at(0))).returncode == 0
    run.assert_same_as(taught)


def test_without_a_teacher_the_moving_average_labels_and_resuming_is_exact(run, other_run, cli, steps):
    # Most layers are frozen, since these few steps would only unsettle their BatchNorm.
    settings = (
        "-c teacher/best_ckpt.pth unlabelled=photos input_size=64,96 freeze=backbone,head.stems,*_convs"
    )
    done = cli(*other_run.words(settings))
    assert done.stderr.count("moving average has labelled") == 2
    counts = [len(batches) for batches in steps]
    assert counts == sorted(counts)
    assert counts.index(2) == pytest.approx(0.4 * len(counts), abs=1)
    # It stops after the first step with photos.
    assert cli(*run.words(settings, signal_at(counts.index(2) + 1))).returncode == 143
    assert cli(*run.words(f"{settings} --resume", signal_at(0))).returncode == 0
    run.assert_same_as(other_run)


def test_a_teacher_is_an_ancestor_whose_training_images_do_not_validate(taught, template):
    known, lineage = (
        load_checkpoint(template / "teacher").lineage.trained,
        load_checkpoint(taught.folder).lineage,
    )
    assert lineage.validated == held_out(template) - known != held_out(template)
    assert lineage.trained >= known | {
        digest_of(file.read_bytes()) for file in (template / "photos").iterdir()
    }


def test_photos_that_become_unreadable_do_not_end_the_run(run, cli):
    damage = in_loss("[open(f'photos/{seed}.jpg', 'w').close() for seed in range(3)]")
    done = cli(*run.words(f"{TAUGHT} cache=off max_unreadable=0", damage))
    assert done.returncode == 0
    assert done.stderr.count("photo stands in") == 3


def test_deep_photos_are_scaled_as_each_model_takes_them(run, cli, root, steps):
    (root / "deep").mkdir()
    for seed in range(3):
        cv2.imwrite(root / f"deep/{seed}.png", picture(100 + seed).astype(np.uint16) * 4)
    change_teacher(root, settings=SETTINGS | {"pixel_range": (0, 1020)})
    plain = "max_epoch=1 mosaic_prob=0 hsv_prob=0"
    assert cli(*run.words(f"{TAUGHT} {plain} unlabelled=deep pixel_range=0,2040")).returncode == 0
    assert steps[0][1].certainty.any()
    assert steps[0][1].images.max() == pytest.approx(128, abs=4)


FLIPPING = """
        def get_transform(self):
            def flip(sample, rng):
                width = sample.image.shape[1]
                boxes = sample.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
                return sample.replace(image=sample.image[:, ::-1], boxes=boxes)
            return flip
"""


@pytest.mark.parametrize(
    ("settings", "exp"),
    [
        (
            "train_on_crops=true test_size=128 accumulate=2 buckets=boxes enable_mixup=true mosaic_window=4",
            FLIPPING,
        ),
        ("source_weights=1,2 buckets=aspect repeat_threshold=0.9 re_prob=1", None),
    ],
)
def test_it_works_with_other_features(run, cli, root, steps, settings, exp):
    shutil.copytree(root / "data", root / "more")
    done = cli(*run.words(f"{TAUGHT} max_epoch=1 no_aug_epochs=0 {settings}", exp))
    assert done.returncode == 0, done.stderr
    assert all(photos.certainty.any() for _, photos in steps)
    assert run.rows("skipped")[-1]["skipped"] == 0


def test_ranks_share_the_labelling(run, taught, root):
    ranks = Command.as_ranks(2, run.words(f"{TAUGHT} max_epoch=1"), root)
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    mine, alone = (each.checkpoint()["training"]["self_training"]["labels"] for each in (run, taught))
    torch.testing.assert_close(mine, alone, rtol=0, atol=0.05)


OWN_LOSS = """
        def get_loss(self):
            class Loss(torch.nn.Module):
                def forward(self, raw, targets, counts, grid, use_l1):
                    return {"all": raw.mean()}
            return Loss()
"""
OWN_OBJECTIVE = """
        def get_objective(self, model):
            return torch.nn.Identity()
"""


@pytest.mark.parametrize(
    ("settings", "exp", "remedy"),
    [
        ("teacher=teacher", None, "unlabelled=FOLDER"),
        ("unlabelled=photos teacher=absent.pth", None, "absent.pth"),
        (f"{TAUGHT} classes={CLASSES[0]}", None, "traffic light"),
        (TAUGHT, OWN_LOSS, "certainty"),
        (TAUGHT, OWN_OBJECTIVE, "subclass of Objective"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(run, cli, settings, exp, remedy):
    refused = cli(*run.words(settings, exp))
    assert refused.returncode == 2
    assert remedy in refused.stderr
    assert not (run.folder / "settings.json").exists()


def test_a_teacher_that_is_sure_of_nothing_or_knows_every_validation_image_is_refused(run, cli, root):
    flaws = {
        "no box": {"confidence": 0.99},
        "all the labelled validation": {"lineage": Lineage(held_out(root))},
    }
    for cause, changes in flaws.items():
        change_teacher(root, **changes)
        refused = cli(*run.words(TAUGHT))
        assert refused.returncode == 2
        assert cause in refused.stderr


def test_a_teacher_without_a_lineage_needs_the_hold_out_that_it_had(run, cli, root):
    change_teacher(root, lineage=None, settings=SETTINGS | {"split_by": "name", "val_fraction": 0.3})
    refused = cli(*run.words(TAUGHT))
    assert refused.returncode == 2
    assert "split_by=name" in refused.stderr
    assert cli(*run.words(f"{TAUGHT} split_by=name max_epoch=1")).returncode == 0


def test_photos_that_have_only_boxes_are_not_rotated_freely_with_the_masks(root):
    settings = {
        "data_dir": root / "data",
        "val_fraction": 0.3,
        "degrees": 180,
        "input_size": 64,
        "cache": "off",
    }
    exp = resolve(Nano().update(**settings), Start(), cpu := torch.device("cpu")).exp
    self_training = SelfTraining(exp, photos := find_photos([root / "photos"]), CLASSES, Masks(), cpu)
    box = Objects(np.array([[2, 2, 20, 20.0]]), np.zeros(1, int), np.ones(1, np.float32))
    self_training.take([box] * len(photos), 0)
    assert self_training._loader.dataset.augmentation.degrees == 10
