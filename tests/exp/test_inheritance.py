"""What resuming and continuing keep of a run, and which validation images they trust."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import detector
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.upgrade import upgrade
from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.images.digests import image_digests
from detector.engine.run_dir import _deployable
from detector.errors import CheckpointError, DataError
from detector.exp import Exp, Nano
from detector.exp.data import lineage_of
from detector.exp.derived import as_given, publish
from detector.exp.resolve import resolve
from detector.exp.settings import settings_of
from detector.exp.start import Start
from tests.datasets.footage import clip, jpeg, photo, yolo
from tests.engine.runs import Run
from tests.inference.samples import write_picture

CPU = torch.device("cpu")
CHOICES = {"flip_prob": 0, "nmsthre": 0.4, "max_detections": 300, "degrees": 3, "box_voting": False}


def folder_of(root, side, first=0):
    """Frames of 320 × 640 with one object of this side each. Folders with another `first` share no image."""
    for number, split in enumerate(["train"] * 4 + ["val"] * 2, first):
        image = write_picture(root / split / f"{number}.jpg", number, (320, 640))
        image.with_suffix(".txt").write_text(f"0 0.5 0.5 {side / 640} {side / 320}\n")
    (root / "data.yaml").write_text("train: train\nval: val\nnames: [thing]\n")
    return str(root)


@pytest.fixture
def large(tmp_path):
    return folder_of(tmp_path / "large", 100)


@pytest.fixture
def tiny(tmp_path):
    return folder_of(tmp_path / "tiny", 10, first=10)


def checkpoint_of(exp, parent=None):
    """What a run of this experiment would save, but for its weights."""
    run = resolve(exp, Start(weights=parent), CPU)
    settings, lineage = settings_of(run.exp) | {"started_from": parent and "it"}, lineage_of(run.sources)
    weights = {"backbone.backbone.stem.conv.conv.weight": torch.zeros(1)}
    return Checkpoint(
        weights, run.classes, settings=settings, given=run.given, lineage=lineage, task=run.task
    )


def continued(parent, kind=Exp, **settings):
    return resolve(kind().update(**settings), Start(weights=parent), CPU).exp


def resumed(checkpoint, **settings):
    return resolve(Nano().update(**settings), Start(resumed=checkpoint), CPU).exp


@pytest.mark.parametrize("kind", [Exp, Nano])
def test_choices_last_through_the_generations_and_derived_values_do_not(large, tiny, kind):
    first = checkpoint_of(Nano().update(data_dir=large, lr=0.3, max_epoch=7, **CHOICES))
    second = checkpoint_of(kind().update(data_dir=tiny, nmsthre=0.3), first)
    third = continued(replace(second, settings=second.settings | {"vflip_prob": 0.5}), kind, data_dir=tiny)
    assert {name: getattr(third, name) for name in CHOICES} == CHOICES | {"nmsthre": 0.3}
    assert third.vflip_prob == 0
    assert third.lr != 0.3
    assert third.max_epoch > 7


def test_a_resumed_run_remembers_what_was_given_at_its_start(large):
    first = checkpoint_of(Nano().update(data_dir=large, **CHOICES))
    assert set(resolve(Nano(), Start(resumed=first), CPU).given) >= CHOICES.keys()


def test_auto_takes_a_choice_back(large):
    assert continued(checkpoint_of(Nano().update(data_dir=large, degrees=3)), degrees="auto").degrees == 0


def test_what_was_carried_over_does_not_stick_to_the_users_experiment(large, tiny, tmp_path):
    third = folder_of(tmp_path / "third", 100, first=20)
    parent = checkpoint_of(Nano().update(data_dir=large, extra_data=tiny, nmsthre=0.4))
    exp = Exp().update(extra_data=third)
    publish(resolve(exp, Start(weights=parent), CPU).exp, exp)
    assert as_given(exp).extra_data == (third,)
    assert as_given(exp).nmsthre == Exp.nmsthre


def test_extra_data_adds_up_over_the_rounds_and_the_same_command_resumes_with_all(large, tiny, tmp_path):
    third = folder_of(tmp_path / "third", 100, first=20)
    parent = checkpoint_of(Nano().update(data_dir=large, extra_data=tiny))
    child = checkpoint_of(Exp().update(extra_data=third), parent)
    assert child.settings["extra_data"] == (tiny, third)
    assert resumed(child, extra_data=third).extra_data == (tiny, third)
    assert continued(parent, Nano, data_dir=large).extra_data == (tiny,)
    assert continued(parent, extra_data="none").extra_data == ()
    assert continued(parent, data_dir=third).extra_data == ()
    shutil.rmtree(tiny)
    assert continued(parent, extra_data=third).extra_data == (third,)


def test_chosen_classes_stay_while_the_data_does(shapes, renamed_shapes):
    parent = checkpoint_of(Nano().update(data_dir=shapes, classes="cross"))
    assert continued(parent).classes == ("cross",)
    assert continued(parent, classes="none").classes == ()
    assert continued(parent, data_dir=renamed_shapes).classes == ()


@pytest.mark.parametrize("kind", [Exp, Nano])
def test_a_derived_scale_follows_the_new_data_and_a_given_one_stays(large, tiny, kind):
    on_crops = checkpoint_of(kind().update(data_dir=tiny), checkpoint_of(Nano().update(data_dir=large)))
    assert on_crops.settings["train_on_crops"] is True
    assert on_crops.settings["test_size"] == (320, 640)
    assert continued(on_crops, kind, data_dir=large).test_size == (416, 416)
    for given in ({"test_size": 416}, {"input_size": 416}, {"train_on_crops": False}):
        parent = checkpoint_of(Nano().update(data_dir=large, **given))
        assert continued(parent, kind, data_dir=tiny).test_size == (416, 416)


@pytest.mark.parametrize("go_on", [resumed, continued])
def test_another_input_size_keeps_the_scale(tiny, go_on):
    on_crops = checkpoint_of(Nano().update(data_dir=tiny))
    exp = go_on(on_crops, input_size=256)
    assert exp.train_on_crops is True
    assert exp.test_size == (320, 640)
    assert go_on(on_crops, input_size=256, train_on_crops=False).test_size == (256, 256)
    assert go_on(checkpoint_of(Nano().update(data_dir=tiny, test_size=512)), input_size=256).test_size == (
        512,
        512,
    )


def test_format_1_shows_choices_by_their_values_and_resumes_with_the_mirror_that_it_had(large):
    settings = checkpoint_of(Nano().update(data_dir=large, flip_prob=0, nmsthre=0.4)).settings
    del settings["mixup_flip_prob"]
    content = upgrade({"format_version": 1, "settings": settings, "training": None})
    old = Checkpoint({}, ("thing",), settings=content["settings"], given=content["given"])
    assert set(old.given) == {"flip_prob", "nmsthre"}
    assert resumed(old, flip_prob=0).get_augmentation().mixup_flip_prob == 0.5
    assert continued(old).get_augmentation().mixup_flip_prob is None


def test_a_validation_split_that_the_weights_were_wholly_trained_on_is_refused(large):
    parent = checkpoint_of(Nano().update(data_dir=large))
    Path(large, "data.yaml").write_text("train: val\nval: train\nnames: [thing]\n")
    with pytest.raises(DataError, match="val_ann"):
        continued(parent)


def test_training_images_are_known_in_an_export_that_saved_them_anew_and_split_them_anew(tmp_path):
    first = {f"{'val' if i < 2 else 'train'}/{i}.jpg": photo(i) for i in range(8)}
    again = {f"{'val' if i < 5 else 'train'}/new{i}.jpg": jpeg(photo(i), 60) for i in range(8)}
    parent = checkpoint_of(Nano().update(data_dir=yolo(tmp_path / "first", first)))
    run = resolve(Exp().update(data_dir=yolo(tmp_path / "again", again)), Start(weights=parent), CPU)
    assert [Path(file).stem for file in run.sources["again"].splits["val"].files] == ["new0", "new1"]
    assert len(run.seen_before) == 6 + 3


@pytest.mark.parametrize(("frames", "rule"), [(1, "group"), (10, "name")])
def test_a_run_that_held_out_by_name_is_continued_so_if_it_was_trained_on_every_clip(tmp_path, frames, rule):
    clips = [clip(n, frames) for n in range(60 // frames)]
    yolo(tmp_path, {f"{n}_{i}.jpg": frame for n, each in enumerate(clips) for i, frame in enumerate(each)})
    parent = replace(checkpoint_of(Nano().update(data_dir=tmp_path, split_by="name")), given=())
    run = resolve(Exp(), Start(weights=parent), CPU)
    assert run.exp.split_by == rule
    assert lineage_of(run.sources).validated == parent.lineage.validated


def test_new_clips_validate_such_a_run_by_groups(tmp_path):
    old, new = (
        yolo(
            tmp_path / str(first),
            {f"{n}_{i}.jpg": each for n in range(first, first + count) for i, each in enumerate(clip(n, 8))},
        )
        for first, count in ((0, 8), (20, 2))
    )
    parent = replace(checkpoint_of(Nano().update(data_dir=old, split_by="name")), given=())
    assert continued(parent, extra_data=[new]).split_by == "group"


def test_images_that_an_ancestor_trained_on_choose_nothing_and_eval_scores_the_same(cli, large, tmp_path):
    def train(name, *words):
        run = Run(large, tmp_path, name)
        result = cli(*run.words("max_epoch=1"), *words)
        assert result.returncode == 0, result.stderr
        return run.folder

    first, unseen = train("first"), set(image_digests(load_dataset(large).splits["val"]))
    for file in (tmp_path / "large/train").glob("0.*"):
        file.rename(tmp_path / f"unused{file.name}")
    second = train("second", "-c", first)
    for file in tmp_path.glob("unused0.*"):
        file.rename(tmp_path / "large/val" / file.name)
    third = train("third", "-c", second)
    assert load_checkpoint(third).lineage.validated == unseen
    assert (
        load_checkpoint(train("third", "--resume", "max_epoch=2") / "latest_ckpt.pth").lineage.validated
        == unseen
    )
    assert "2 images at" in cli("eval", "-c", third, "report=false").stderr


class OwnSplit(Exp):
    def get_data(self, folder, splits):
        def index(split):
            files = sorted(folder.glob(f"{split}/*.jpg"))
            return Index.from_records(
                ["thing"], [Record(f, (320, 640), [(9, 9, 99, 99)], [0]) for f in files]
            )

        return Dataset("own", folder, ("thing",), {"train": index("val"), "val": index("train")})


def test_data_that_a_run_read_with_its_own_code_is_not_read_without_it(large, tiny, tmp_path):
    sizes = {"width": 0.0625, "depth": 0.33, "input_size": 64, "batch_size": 2, "max_epoch": 1}
    quiet = {"output_dir": tmp_path, "report": False, "device": "cpu", "num_threads": 1}
    run = detector.train(OwnSplit().update(data_dir=large, **sizes, **quiet))
    export = detector.export(detector.load(run), tmp_path / "model.onnx", opset=17, score=False)
    copy = shutil.copytree(large, tmp_path / "copy")
    for refused in (
        lambda: detector.evaluate(Exp(), run),
        lambda: detector.evaluate(Exp().update(data_dir=copy), export),
        lambda: detector.compare([run, export]),
        lambda: detector.train(Exp().update(exp_name="next", **quiet), run),
        lambda: detector.train(Exp().update(exp_name=run.name, **quiet), resume=True),
    ):
        with pytest.raises(CheckpointError, match="get_data"):
            refused()

    def scored(exp):
        detector.evaluate(exp.update(test_conf=0), run, results_file=tmp_path / "found.json")
        return len({row["image_id"] for row in json.loads((tmp_path / "found.json").read_text())})

    assert scored(OwnSplit()) == 4
    with pytest.raises(DataError, match="trained on all"):  # The folder's own val is what it was trained on.
        scored(Exp().update(custom_data=False))
    assert scored(Exp().update(data_dir=tiny)) == 2


def test_weights_that_have_lost_their_extra_data_go_on_with_their_own_data_only_if_told_how(
    large, tiny, tmp_path
):
    parent = checkpoint_of(Nano().update(data_dir=large, extra_data=tiny))
    parent, plain = _deployable(parent), _deployable(checkpoint_of(Exp().update(extra_data="none"), parent))
    assert continued(plain, data_dir=large).extra_data == ()
    with pytest.raises(CheckpointError, match="extra_data=none"):
        continued(parent, data_dir=large)
    assert continued(parent, data_dir=large, extra_data=tiny).extra_data == (tiny,)
    assert continued(parent, data_dir=large, extra_data="none").extra_data == ()
    assert continued(parent, data_dir=folder_of(tmp_path / "other", 100, first=20)).extra_data == ()


def test_weights_without_a_lineage_keep_their_hold_out_once_their_data_has_moved(tmp_path):
    folder = yolo(tmp_path / "before", {f"{n}.jpg": photo(n) for n in range(30)})
    parent = checkpoint_of(Nano().update(data_dir=folder, split_by="name"))
    moved = Exp().update(data_dir=Path(folder).rename(tmp_path / "after"))
    run = resolve(moved, Start(weights=replace(parent, given=(), lineage=None)), CPU)
    assert run.exp.split_by == "name"
    assert lineage_of(run.sources).validated == parent.lineage.validated


def test_the_settings_of_keypoints_last_as_long_as_the_skeleton(shapes):
    points = range(len(checkpoint_of(Nano().update(data_dir=shapes, task="keypoints")).task.skeleton))
    first = checkpoint_of(
        Nano().update(data_dir=shapes, task="keypoints", flip_idx=[*points], keypoint_sigmas=0.2)
    )
    assert checkpoint_of(Exp(), checkpoint_of(Exp(), first)).task == first.task
    later = continued(checkpoint_of(Exp().update(task="boxes"), first), task="keypoints")
    assert later.flip_idx == ()
    assert later.keypoint_sigmas == ()
