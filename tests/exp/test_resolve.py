"""Settings have one owner: no call leaves anything behind that changes the next."""

import json
import shutil

import pytest
import torch

import detector
from detector.compat import load_experiment
from detector.datasets import ImageStore, load_dataset
from detector.errors import UsageError
from detector.exp import Exp, resolve
from detector.exp.parse import convert, parse_overrides
from detector.exp.settings import TYPES
from detector.text import as_typed
from tests.engine.runs import TINY, signal_at, stall_at
from tests.messages import assert_told
from tests.processes import Command

YOLOX_FILE = "from yolox.exp import Exp as Base\nclass Exp(Base):\n    seed = None\n"


def tiny(run, exp=None):
    settings = parse_overrides(TINY.split()) | {"data_dir": run.data, "output_dir": run.root, "max_epoch": 1}
    del settings["random_size"]
    return (exp or Exp()).update(**settings, exp_name=run.name)


@pytest.mark.parametrize("kind", ["ours", "yolox"])
def test_an_exp_that_is_trained_changed_and_trained_again_is_as_a_new_one(
    run, other_run, renamed_shapes, kind
):
    (path := run.root / "theirs.py").write_text(YOLOX_FILE)
    used, new = (tiny(each, load_experiment(path) if kind == "yolox" else None) for each in (run, other_run))
    changes = {"data_dir": renamed_shapes, "input_size": 96, "batch_size": 5, "basic_lr_per_img": 0.001}
    detector.train(used.update(classes="cross", multiscale_range=0, batch_size=22))
    assert used.num_classes == 1
    assert used.lr == run.settings()["lr"]
    for exp in (used, new):
        detector.train(exp.update(classes=(), multiscale_range=0, **changes), overwrite=True)
    assert run.settings() == other_run.settings() | {"exp_name": "run"}
    run.assert_same_as(other_run)
    for name, kind in TYPES.items():  # What the engine read was of the declared type.
        assert convert(name, getattr(used, name), kind) == getattr(used, name)


def test_a_precision_derived_for_training_does_not_reach_the_export(run, monkeypatch, tmp_path):
    monkeypatch.setattr("detector.devices.default_precision", lambda device: "bf16")
    del (exp := tiny(run).update(batch_size=22)).precision
    best = detector.train(exp) / "best_ckpt.pth"
    assert exp.precision == "bf16"
    assert detector.export(detector.load(best, exp), tmp_path / "model.onnx", opset=17).exists()
    assert exp.precision == "bf16"


def test_a_run_gives_torchs_threads_back(run):
    before = torch.get_num_threads()
    detector.train(tiny(run).update(num_threads=before + 1, batch_size=22))
    assert torch.get_num_threads() == before


def test_a_resumed_run_keeps_its_stall_limit(run, cli, tmp_path):
    cli(*run.words("max_epoch=1"))
    content = run.checkpoint()
    content["settings"]["stall_minutes"] = 7
    torch.save(content, run.folder / "latest_ckpt.pth")
    command = Command(run.words("--resume", stall_at(1)), tmp_path / "log")
    assert command.wait() == 1
    assert "stalled for 7 minutes" in command.output


def test_library_errors_name_arguments_and_the_command_names_flags(run, cli):
    detector.train(tiny(run).update(batch_size=22))
    with pytest.raises(UsageError, match="`resume=True`") as caught:
        detector.train(tiny(run))
    assert " -" not in str(caught.value)
    assert_told(cli(*run.words()).stderr, "--resume", "--overwrite")


def test_a_loaded_detector_scores_as_its_file_does(run, tmp_path):
    best = shutil.copy(detector.train(tiny(run).update(test_conf=0.0001)) / "best_ckpt.pth", tmp_path)
    files = tmp_path / "file.json", tmp_path / "loaded.json"
    for model, file in zip((best, detector.load(best)), files, strict=True):
        detector.evaluate(Exp(), model, results_file=file)
    assert json.loads(files[0].read_text()) == json.loads(files[1].read_text()) != []


@pytest.mark.parametrize(
    ("given", "room", "expected"),
    [(None, 2.0, "ram"), (None, 1.9, None), ("off", 2.0, "off"), ("ram", 0, "ram")],
)
def test_images_are_cached_by_default_if_they_fit_twice(run, monkeypatch, logs, given, room, expected):
    splits = load_dataset(run.data).splits
    exp = tiny(run).update(cache=given, multiscale_range=0, batch_size=22)
    stores = ImageStore(splits["train"], (64, 64)), ImageStore(splits["val"], (64, 64), fitted=True)
    needed = sum(store.read(i).nbytes for store in stores for i in range(len(store.index)))
    monkeypatch.setattr(resolve, "room_in_ram", lambda: room * needed)
    detector.train(exp)
    assert exp.cache == expected
    assert sum("Cached" in line for line in logs) == (2 if expected == "ram" else 0)


@pytest.mark.parametrize("recipe", ["auto", "yolox"])
def test_the_log_opens_with_the_recipes_choices_and_leaves_the_rest_to_a_file(run, cli, recipe):
    assert cli(*run.words(f"recipe={recipe} max_epoch=1 batch_size=22")).returncode == 0
    opening = (run.folder / "train_log.txt").read_text().partition("epoch 1/1")[0]
    settings = run.settings()
    assert_told(opening, f"recipe={recipe}", "settings.json")
    for name in ("optimizer_type", "scheduler", "lr", "mosaic_scale"):
        value = tuple(settings[name]) if name == "mosaic_scale" else settings[name]
        assert_told(opening, f" {name}={as_typed(value)}", ": ")
    assert "batch_size=" not in opening  # It was given.
    assert sum(f"{name}=" in opening for name in TYPES) < 20
    assert settings.keys() >= TYPES.keys()


def test_a_run_says_what_it_starts_from_and_keeps_the_length_that_it_derived(
    run, other_run, cli, monkeypatch
):
    monkeypatch.setattr("detector.exp.recipes._EPOCHS_FOR_500_IMAGES", 10)  # So few images would get all 300.
    assert_told(cli(*run.words("max_epoch=1")).stderr, "random weights", "-c pretrained")

    words = [word for word in other_run.words(exp=signal_at(2)) if word != "max_epoch=2"]
    stopped = cli(*words, "-c", run.folder)
    epochs = other_run.settings()["max_epoch"]
    assert epochs < 300
    assert_told(stopped.stderr, "22 images", f"max_epoch={epochs}")
    assert "random weights" not in stopped.stderr
    cli(*words, "--resume")
    assert other_run.checkpoint()["step"] == 4
    assert other_run.settings()["max_epoch"] == epochs
