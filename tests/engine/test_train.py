import csv
import json
import os
import pty
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detector.datasets.synthetic import draw_shapes
from tests.engine.runs import FROZEN, TINY
from tests.processes import Command

ROOT = Path(__file__).parents[2]


def test_a_run_keeps_its_contract(run, cli):
    result = cli(
        *run.words("max_epoch=3 no_aug_epochs=1 eval_interval=2 print_interval=1 save_history_ckpt=1")
    )
    assert result.returncode == 0, result.stderr
    assert {path.name for path in run.folder.glob("[!.]*")} == {
        *(f"{name}_ckpt.pth" for name in ("latest", "best", "step_12", "epoch_2", "epoch_3")),
        *("train_log.txt", "settings.json", "metrics.jsonl", "tensorboard", "first_batch.jpg"),
    }
    assert [(row["step"], row["epoch"]) for row in run.rows("loss")] == [
        (s + 1, s // 6 + 1) for s in range(18)
    ]
    assert [row["l1_loss"] > 0 for row in run.rows("loss")] == [False] * 12 + [True] * 6
    assert [(row["step"], row["epoch"]) for row in run.rows("ap50")] == [(12, 2), (18, 3)]
    assert run.settings()["num_classes"] == len(run.checkpoint("best")["classes"])
    assert None not in (run.settings()["lr"], run.settings()["warmup_epochs"])
    assert "22 images" in (run.folder / "train_log.txt").read_text()
    assert "likeliest causes" in result.stderr
    assert "\x1b" not in result.stderr
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(
        [r["loss"] for r in run.rows("loss")]
    )

    before = (run.folder / "train_log.txt").read_text()
    assert (refused := cli(*run.words())).returncode == 2
    assert "--overwrite" in refused.stderr
    assert cli(*run.words("--overwrite num_classes=99")).returncode == 2
    assert run.checkpoint()["step"] == 18
    assert (run.folder / "train_log.txt").read_text() == before
    (run.folder / "notes.txt").write_text("mine")
    assert cli(*run.words("--overwrite max_epoch=1")).returncode == 0
    assert sorted(path.name for path in run.folder.glob("*.pth")) == ["best_ckpt.pth", "latest_ckpt.pth"]
    assert [row["step"] for row in run.rows()] == [6, 6]
    assert (run.folder / "notes.txt").read_text() == "mine"


def test_it_learns_and_eval_and_score_agree_with_training(learnt, cli, tmp_path):
    trained = learnt.rows("ap")[-1]
    assert trained["ap50"] > 0.5

    files = {name: tmp_path / f"{name}.json" for name in ("eval", "results", "score", "rect")}
    evaluate = "eval", "-c", learnt.folder / "best_ckpt.pth"
    assert "AP50" in cli(*evaluate, "--json", files["eval"], "--results", files["results"]).stdout
    cli("score", learnt.data, files["results"], "--json", files["score"], "--scorer", "pycocotools")
    cli(*evaluate, "--json", files["rect"], "rect_eval=true", "data_num_workers=1")
    evaluated, _, scored, rectangular = (json.loads(path.read_text()) for path in files.values())
    assert evaluated["stats"][:2] == pytest.approx([trained["ap"], trained["ap50"]], abs=1e-4)
    assert scored["stats"] == pytest.approx(evaluated["stats"], abs=1e-3)
    assert rectangular["stats"][0] == pytest.approx(trained["ap"], abs=0.05)
    assert list(evaluated["per_class"]) == learnt.checkpoint()["classes"]

    # Three ranks, started by our launcher, give the same figures to the last digit.
    assert (
        Command([*evaluate, "-d", 3, "num_threads=1", "--json", files["score"]], tmp_path / "log").wait() == 0
    )
    cli(*evaluate, "num_threads=1", "--json", files["eval"])
    assert files["score"].read_text() == files["eval"].read_text()


@pytest.mark.parametrize(
    "settings",
    [
        "--cache recipe=yolox",
        "precision=bf16 scheduler=warmcos max_grad_norm=1 ema=false --cache disk",
        "--fp16 scheduler=multistep milestones=0.5 channels_last=false",
        "input_size=64x128 buckets=boxes scorer=pycocotools --legacy re_prob=1",
        *(
            pytest.param(f"device=cuda precision={p} data_num_workers=2", marks=pytest.mark.cuda)
            for p in ("bf16", "fp16")
        ),
    ],
)
def test_other_settings_train(run, cli, settings):
    result = cli(*run.words(f"max_epoch=3 warmup_epochs=0 {settings}"))
    assert result.returncode == 0, result.stderr
    # Only fp16 may skip steps, while its loss scale comes down.
    assert run.rows("loss")[-1]["skipped"] <= (9 if "fp16" in settings else 0)
    assert "not finite" not in result.stderr
    assert all(tensor.isfinite().all() for tensor in run.checkpoint()["model"].values())
    assert run.checkpoint()["pixels"]["channels"] == ("rgb" if "legacy" in settings else "bgr")


def test_accumulating_gives_the_whole_batchs_step(run, other_run, cli):
    # A loss that is a plain mean, and frozen statistics, make the two comparable exactly.
    body = """
        def get_loss(self):
            class Mean(torch.nn.Module):
                def forward(self, raw, *rest):
                    return {"mean": raw.square().mean()}
            return Mean()
    """
    for each, parts in ((run, 1), (other_run, 2)):
        assert cli(*each.words(f"recipe=yolox max_epoch=1 accumulate={parts}", FROZEN + body)).returncode == 0
    torch.testing.assert_close(run.checkpoint()["model"], other_run.checkpoint()["model"])
    assert run.rows("loss")[0]["loss"] == pytest.approx(other_run.rows("loss")[0]["loss"], rel=1e-5)
    needs_file = cli("eval", "-c", run.folder / "best_ckpt.pth")
    assert needs_file.returncode == 2
    assert "custom model" in needs_file.stderr


def test_fine_tuning_onto_other_classes(run, other_run, cli, renamed_shapes):
    cli(*run.words("max_epoch=1 --legacy"))
    other_run.data = renamed_shapes
    result = cli(*other_run.words("max_epoch=1 lr=0"), "-c", run.folder / "best_ckpt.pth")
    assert "yet to learn: <wedge> {0}" in result.stderr
    assert "no longer detect them: triangle" in result.stderr
    before, after, key = run.checkpoint(), other_run.checkpoint(), "head.reg_preds.0.weight"
    assert torch.equal(before["model"][key], after["model"][key])
    assert after["pixels"] == before["pixels"]
    assert "<wedge> {0}" in after["classes"]


def test_two_sources_are_joined_by_name_and_reported_apart(run, cli, shapes, renamed_shapes):
    result = cli(
        *run.words(f"sources={shapes},{renamed_shapes} source_weights=1,3 buckets=aspect print_interval=8")
    )
    assert result.returncode == 0, result.stderr
    assert "renamed has no labels for triangle" in result.stderr
    assert "shapes has no labels for <wedge> {0}" in result.stderr
    assert re.search(r"renamed: \d+ \(7\d%\)", result.stderr)
    assert run.checkpoint()["classes"][-1] == "<wedge> {0}"
    assert {name for row in run.rows("loss") for name in row["sources"]} == {"shapes", "renamed"}
    last = run.rows("ap")[-1]
    assert last["step"] == 16
    assert list(last["sources"]) == ["shapes", "renamed"]
    assert "renamed\nPrecision" in cli("eval", "-c", run.folder / "best_ckpt.pth").stdout


def test_with_no_validation_split_a_share_is_held_out_and_saved(run, cli, tmp_path):
    run.data = draw_shapes(tmp_path / "data", train=30, val=0, size=64)
    assert cli(*run.words("max_epoch=1 val_fraction=0.3")).returncode == 0
    held_out = (run.folder / "held_out.txt").read_text().splitlines()
    assert run.rows()[-1]["step"] == -(-(30 - len(held_out)) // 4)
    assert f"{len(held_out)} images at" in cli("eval", "-c", run.folder / "best_ckpt.pth").stderr


def test_a_test_split_without_labels_gives_a_results_file(run, cli, tmp_path):
    cli(*run.words("max_epoch=1"))
    data = shutil.copytree(run.data, tmp_path / "data")
    [val] = data.glob("annotations/*val*.json")
    content = json.loads(val.read_text())
    del content["annotations"]
    for image in content["images"]:
        image["id"] += 1000
    (data / "annotations/image_info_test-dev2017.json").write_text(json.dumps(content))
    shutil.copytree(next(data.glob("val*")), data / "test2017")
    words = "eval", "-c", run.folder / "best_ckpt.pth", "--test", "--conf", "1e-6", f"data_dir={data}"
    words += ("test_ann=image_info_test-dev2017.json",)
    assert cli(*words).returncode == 0
    assert cli(*words, "--results", tmp_path / "dev.json").returncode == 0
    found = json.loads((tmp_path / "dev.json").read_text())
    assert found == json.loads((run.folder / "eval_test/detections.json").read_text())
    assert {each["image_id"] for each in found} == {image["id"] for image in content["images"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("num_classes=80", "num_classes is 80, but the data has"),
        ("data_dir=/no/such/folder", "/no/such/folder"),
        ("-c nothing.pth", "no checkpoint file"),
        ("-c pretrained", "No weights were released"),
        ("device=tpu", "device must be"),
        ("rank_groups=true", "two sources or more"),
        ("-d 3", "multiple of 3"),
        ("--num_machines 2", "--dist-url"),
        ("--resume --overwrite", "one of them"),
    ],
)
def test_a_mistake_is_told_in_a_line_before_any_step(run, cli, settings, message):
    result = cli(*run.words(settings))
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert not list(run.root.glob("*/*.pth"))
    assert not (run.folder / "settings.json").exists()


def test_evaluation_is_tried_before_the_first_step(run, cli):
    body = """
        def get_model(self):
            model = super().get_model()
            model.head.register_forward_pre_hook(lambda head, inputs: None if head.training else 1 / 0)
            return model
    """
    with pytest.raises(ZeroDivisionError):
        cli(*run.words("", body))
    assert not (run.folder / "metrics.jsonl").exists()


def use_a_terminal():
    reader, terminal = pty.openpty()
    if os.fork() == 0:
        os.close(terminal)
        try:
            while text := os.read(reader, 4096):
                os.write(1, text)
        finally:
            os._exit(0)
    os.dup2(terminal, 2)


def test_a_terminal_gets_a_progress_bar(run, tmp_path):
    command = Command(run.words(), tmp_path / "log", {"TERM": "xterm"}, use_a_terminal)
    assert command.wait() == 0
    assert "━" in command.output
    assert "epoch 2/2  loss" in command.output


def test_yoloxs_script_names_are_the_same_commands(run, monkeypatch):
    for script, words in [
        ("train", run.words("max_epoch 1")[1:]),
        ("eval", ["-c", run.folder / "best_ckpt.pth"]),
    ]:
        monkeypatch.setattr(sys, "argv", [script, *map(str, words)])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(ROOT / f"tools/{script}.py", run_name="__main__")


# These two need a teacher or other data, and have tests of their own.
@pytest.mark.parametrize(
    "path",
    sorted({*ROOT.glob("exps/**/*.py")} - {ROOT / "exps/distillation.py", ROOT / "exps/parquet.py"}),
    ids=lambda path: path.stem,
)
def test_every_example_trains(path, cli, shapes, renamed_shapes, tmp_path):
    data = f"sources={shapes},{renamed_shapes}" if "sources" in path.read_text() else f"data_dir={shapes}"
    result = cli(
        "train",
        "-f",
        path,
        data,
        f"output_dir={tmp_path}",
        *TINY.split(),
        "max_epoch=1",
        "-b",
        22,
        "random_size=2,2",
    )
    assert result.returncode == 0, result.stderr
    assert "is not a setting" not in result.stderr
    assert (tmp_path / path.stem / "best_ckpt.pth").exists()


@pytest.mark.parametrize("name", ["coco", "bccd", "aquarium"])
def test_real_data_trains_with_data_dir_alone(name, real_data, run, cli):
    run.data = real_data / name
    result = cli(*run.words("max_epoch=1 batch_size=32 mosaic_prob=0.1"))
    assert result.returncode == 0, result.stderr
    assert len(run.checkpoint()["classes"]) == {"coco": 80, "bccd": 3, "aquarium": 7}[name]
    assert ("VOC 11-point" in result.stderr) == (name == "bccd")


def test_the_released_nano_scores_as_in_the_reference(real_data, cli, tmp_path):
    words = "eval", "-c", real_data / "weights/yolox_nano.pth", f"data_dir={real_data / 'coco'}", "device=cpu"
    assert "with -f or -n" in cli(*words).stderr
    assert "another network" in cli(*words, "-n", "yolox-s").stderr
    assert (
        "has 80 classes, but the data has 3"
        in cli(*words, "-n", "nano", f"data_dir={real_data / 'bccd'}").stderr
    )
    assert "Try without legacy" in cli(*words, "-n", "nano", "--legacy", "--tsize", 64).stderr
    result = cli(*words, "-n", "yolox-nano", "--conf", 0.001, "--json", tmp_path / "scores.json")
    [warning] = [line for line in result.stderr.splitlines() if "WARNING" in line]
    assert "no boxes of sheep" in warning
    expected = [
        0.3190,
        0.4691,
        0.3429,
        0.1098,
        0.3324,
        0.5131,
        0.2763,
        0.4415,
        0.4667,
        0.1735,
        0.4905,
        0.6745,
    ]
    assert json.loads((tmp_path / "scores.json").read_text())["stats"] == pytest.approx(expected, abs=0.002)


def test_rendering_in_threads_gives_the_same_run_as_in_a_worker(run, other_run, cli):
    for each, workers in ((run, 0), (other_run, 1)):
        assert cli(*each.words(f"num_threads=2 data_num_workers={workers} --cache ram")).returncode == 0
    run.assert_same_as(other_run)


def summary(folder):
    with (folder / "summary.csv").open(encoding="utf-8-sig") as file:
        return next(csv.DictReader(file))


def test_a_run_and_an_evaluation_each_report_on_the_best_weights(run, cli):
    result = cli(*run.words("max_epoch=3 eval_interval=1 test_conf=0 report=true"))
    assert result.returncode == 0, result.stderr
    assert {"index.html", "loss.png", "ap.png", "history.csv"} <= {
        p.name for p in run.folder.glob("report/*")
    }
    best = max(row["ap"] for row in run.rows("ap"))
    assert float(summary(run.folder / "report")["ap"]) == pytest.approx(best, abs=1e-6)
    assert all(row["val_loss"] > 0 for row in run.rows("ap"))

    flags = ["--fuse", "--speed", "--seed", 0, "--bootstrap", 100, "--json", run.root / "scores.json"]
    result = cli("eval", "-expn", run.name, *flags, "output_dir", run.root)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("has no effect") == 3
    low, high = json.loads((run.root / "scores.json").read_text())["ap_interval"]
    assert low <= best <= high
    assert summary(run.folder / "eval_val")["ap"] == summary(run.folder / "report")["ap"]

    (run.root / "taken").write_text("mine")
    result = cli("eval", "-c", run.folder / "best_ckpt.pth", "--report", run.root / "taken")
    assert result.returncode == 0
    assert (run.root / "taken").read_text() == "mine"
    assert "could not be written" in result.stderr
    assert "AP50" in result.stdout

    assert cli(*run.words("max_epoch=1"), "--overwrite").returncode == 0
    assert not list(run.folder.glob("report/[!.]*")), "the replaced run's report would mislead"
