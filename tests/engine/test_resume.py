import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detector import evaluate
from detector.exp import Exp
from tests.engine.runs import FROZEN, in_loss, signal_at
from tests.processes import Command, all_gone, wait_until

KILL_AND_RESUME = Path(__file__).parents[2] / "tools/kill_and_resume.py"


def kill_and_resume(*words):
    result = subprocess.run(
        [sys.executable, KILL_AND_RESUME, *words], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_killed_runs_end_identical():
    report = kill_and_resume("--runs=3", "report=false")
    assert "3 of 3 runs" in report
    assert "KILLED while writing a checkpoint" in report


def test_killed_runs_end_identical_on_two_ranks_with_mixing_buckets_and_erasing(shapes, renamed_shapes):
    settings = f"sources={shapes},{renamed_shapes} buckets=aspect re_prob=0.7 re_mode=pixel batch_size=8"
    assert "1 of 1 runs" in kill_and_resume("--runs=1", "--ranks=2", *settings.split())


@pytest.mark.parametrize(
    ("name", "call", "settings"),
    [("SIGTERM", 2, "recipe=yolox"), ("SIGINT", 6, "--fp16"), ("SIGUSR1", 7, "ema=false accumulate=2")],
)
def test_a_signal_saves_at_the_next_step_and_resuming_is_exact(run, other_run, cli, name, call, settings):
    settings += " no_aug_epochs=1 print_interval=4 eval_interval=1 --resume"
    assert "starting from the beginning" in cli(*other_run.words(settings)).stderr
    assert cli(*run.words(settings, signal_at(call, name))).returncode == 128 + getattr(signal, name)
    assert run.checkpoint()["step"] == (4 if "accumulate" in settings else call)
    resumed = cli(*run.words(f"{settings} data_num_workers=1"))
    assert resumed.returncode == 0
    assert "changed" not in resumed.stderr
    run.assert_same_as(other_run)


def test_dropout_and_sizes_drawn_by_the_experiment_itself_resume_exactly(run, other_run, cli):
    body = """
        def get_model(self):
            model = super().get_model()
            model.head.stems[0].act = torch.nn.Dropout()
            return model
        def get_random_size(self, epoch, rng):
            return (random.choice([64, 96]),) * 2
    """
    settings = "max_epoch=3 multiscale_interval=1 print_interval=1 --resume"
    cli(*run.words(settings, body + signal_at(3)))
    shutil.copytree(run.folder, other_run.folder)
    cli(*run.words(settings, body + signal_at(4)))
    for each in (run, other_run):
        assert cli(*each.words(settings, body)).returncode == 0
    run.assert_same_as(other_run)


def test_early_stopping_jumps_to_the_final_phase_and_resumes_exactly(run, other_run, cli):
    # At a rate of 0 and with frozen statistics, AP stays what it is, so patience runs out.
    settings = (
        "max_epoch=30 no_aug_epochs=2 warmup_epochs=0 patience=2 eval_interval=1 lr=0 test_conf=0 --resume"
    )
    cli(*run.words(settings, FROZEN + signal_at(8)))
    cli(*run.words(settings, FROZEN + signal_at(12)))
    for each in (run, other_run):
        assert cli(*each.words(settings, FROZEN)).returncode == 0
    assert [row["l1_loss"] > 0 for row in run.rows("loss") if row["step"] % 6 == 0] == [False] * 3 + [
        True
    ] * 2
    run.assert_same_as(other_run)


def test_a_finished_run_can_be_extended_and_changes_are_named(run, cli, tmp_path):
    run.data = shutil.copytree(run.data, tmp_path / "data")
    cli(*run.words("flip_prob=0.1 seed=none"))
    rows, seed = run.rows(), run.settings()["seed"]
    assert cli(*run.words("--resume seed=none")).returncode == 0
    assert run.rows() == rows

    [labels] = run.data.glob("annotations/*train*")
    content = json.loads(labels.read_text())
    labels.write_text(json.dumps(content | {"annotations": content["annotations"][1:]}))
    result = cli(*run.words("--resume max_epoch=3 hsv_prob=0 seed=none"))
    assert "hsv_prob: 1.0 -> 0.0; max_epoch: 2 -> 3" in result.stderr
    assert "flip_prob=0.1" in result.stderr
    assert "data has changed since the checkpoint (data/train" in result.stderr
    assert run.rows()[: len(rows)] == rows
    assert run.rows("ap")[-1]["step"] == 18
    assert run.settings()["seed"] == seed

    for change, named in [
        ("width=0.125", "width"),
        ("batch_size=8", "batch_size: 4 -> 8"),
        ("max_epoch=1", "past"),
    ]:
        refused = cli(*run.words(f"--resume max_epoch=4 {change}"))
        assert refused.returncode == 2
        assert named in refused.stderr.splitlines()[-1]
    assert run.checkpoint()["step"] == 18


@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, other_run, cli, damage):
    settings = "checkpoint_minutes=1e-9 keep_checkpoints=3 eval_interval=1 --resume"
    cli(*other_run.words(settings))
    shutil.copytree(other_run.folder, run.folder)
    assert sorted(path.stem for path in run.folder.glob("step*")) == ["step_10_ckpt", "step_11_ckpt"]
    for path in (run.folder / "latest_ckpt.pth", run.folder / "step_11_ckpt.pth"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2 : len(content) // 2 + 300] = bytes([85]) * 300
        path.unlink() if damage == "delete" else path.write_bytes(
            content[:-999] if damage == "cut" else content
        )
    assert "after step 10" in cli(*run.words(settings)).stderr
    run.assert_same_as(other_run)
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [row["step"] for row in run.rows("loss")]

    for path in run.folder.glob("[ls]*.pth"):
        path.write_bytes(b"")
    assert "no whole checkpoint" in cli(*run.words(settings)).stderr
    assert (run.folder / "best_ckpt.pth").exists()


def test_two_runs_cannot_share_a_folder_and_ctrl_c_twice_stops_at_once(run, cli, tmp_path):
    stuck = in_loss("print('stuck', flush=True); time.sleep(600)")
    command = Command(run.words("data_num_workers=2", stuck), tmp_path / "log")
    command.wait_for("stuck")
    assert "Another run is using" in cli(*run.words("--overwrite")).stderr
    workers = command.children()
    assert len(workers) == 2
    os.killpg(command.process.pid, signal.SIGINT)
    command.wait_for("Ctrl-C again")
    assert command.process.is_alive()
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait() == 130
    wait_until(lambda: all_gone(workers), seconds=20)


def test_a_signal_to_every_process_during_evaluation_loses_nothing(run, other_run, cli, tmp_path):
    body = """
        def get_model(self):
            model, calls = super().get_model(), []
            def hook(head, inputs):
                calls.append(head.training)
                if calls[-2:] == [True, False]:
                    os.killpg(0, signal.SIGTERM)
            model.head.register_forward_pre_hook(hook)
            return model
    """
    command = Command(run.words("eval_interval=1 data_num_workers=1", body), tmp_path / "log")
    assert command.wait() == 143, command.output
    assert "Traceback" not in command.output
    assert run.checkpoint()["step"] == 6
    assert run.rows("ap") == []
    for each in (run, other_run):
        cli(*each.words("eval_interval=1 --resume"))
    run.assert_same_as(other_run)


def test_overwriting_keeps_the_old_checkpoints_until_the_new_run_has_saved(run, cli):
    cli(*run.words("max_epoch=1"))
    before = (run.folder / "best_ckpt.pth").read_bytes()
    for _ in range(2):
        assert cli(*run.words("--overwrite", in_loss("raise MemoryError"))).returncode == 1
    assert (run.folder / "overwritten_run/best_ckpt.pth").read_bytes() == before
    assert cli(*run.words("max_epoch=1"), "-c", run.folder / "overwritten_run/best_ckpt.pth").returncode == 0
    assert not (run.folder / "overwritten_run").exists()


def test_resuming_from_a_named_checkpoint(run, other_run, cli):
    cli(*run.words())
    earlier, weights_only = run.folder / "step_6_ckpt.pth", run.folder / "best_ckpt.pth"
    assert "after step 6" in cli(*other_run.words("--resume"), "-c", earlier).stderr
    assert "after step 12" in cli(*other_run.words("--resume"), "-c", earlier).stderr
    assert "weights only" in cli(*run.words("--resume"), "-c", weights_only).stderr
    assert "after step 6" in cli(*run.words("--resume"), "-c", earlier).stderr
    run.assert_same_as(other_run)


def test_resuming_with_other_trainable_weights_is_refused(run, cli):
    body = """
        def get_model(self):
            model = super().get_model()
            model.head.requires_grad_(False)
            return model
    """
    cli(*run.words("max_epoch=1", body))
    result = cli(*run.words("--resume"))
    assert result.returncode == 2
    assert "other weights are trained now: head." in result.stderr


@pytest.mark.parametrize(
    ("device", "saved", "has_bf16", "precision"),
    [
        ("cpu fp32", "bf16", False, "bf16"),
        ("cpu fp32", "fp32", True, "fp32"),
        ("cpu bf16", "bf16", False, "fp32"),
        ("cuda bf16", "bf16", False, "fp32"),
        ("cuda fp16", "fp16", True, "bf16"),
    ],
)
def test_precision_is_kept_only_on_the_same_kind_of_device(
    run, cli, monkeypatch, device, saved, has_bf16, precision
):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: has_bf16)
    words = [word for word in run.words("max_epoch=1 batch_size=22") if not word.startswith("precision=")]
    cli(*words, "precision=fp32")
    content = run.checkpoint()
    content["settings"]["precision"], content["training"]["device"] = saved, device
    torch.save(content, run.folder / "latest_ckpt.pth")
    assert cli(*words, "--resume").returncode == 0
    assert run.settings()["precision"] == precision


def test_a_run_follows_its_data_to_another_folder(run, cli, tmp_path):
    first = cli(
        *run.words("max_epoch=1 classes=cross train_ann=instances_val.json train_images=val val_fraction=0.5")
    )
    assert first.returncode == 0, first.stderr
    run.data = shutil.copytree(run.data, tmp_path / "moved")
    result = cli(*run.words("--resume"))
    assert result.returncode == 0
    assert "data has changed" not in result.stderr
    assert run.settings()["classes"] == ["cross"]
    assert run.settings()["train_ann"] == "instances_val.json"


@pytest.mark.parametrize(
    "way", ["corrected labels", "other thresholds", "another folder", "an earlier step", "damage"]
)
def test_the_best_ap_is_always_that_of_the_best_file(learnt, run, cli, tmp_path, way):
    run.data, words = shutil.copytree(learnt.data, tmp_path / "data"), ["--resume"]
    if way == "another folder":
        words += ["-c", learnt.folder / "latest_ckpt.pth"]
    else:
        shutil.copytree(learnt.folder, run.folder)
    if way == "corrected labels":
        [labels] = run.data.glob("annotations/*val*")
        content = json.loads(labels.read_text())
        labels.write_text(json.dumps(content | {"annotations": content["annotations"][::3]}))
    elif way == "other thresholds":
        words += ["test_conf=0.7"]
    elif way == "an earlier step":
        words += ["-c", run.folder / "step_32_ckpt.pth", "max_epoch=1", "no_aug_epochs=0", "warmup_epochs=0"]
    elif way == "damage":
        (run.folder / "best_ckpt.pth").write_bytes(b"")
    result = cli(
        "train",
        "-n",
        "yolox-tiny",
        "width=0.125",
        f"data_dir={run.data}",
        f"output_dir={run.root}",
        "-expn",
        run.name,
        "report=false",
        *words,
    )
    assert result.returncode == 0, result.stderr
    today = Exp().update(data_dir=run.data, test_conf=run.settings()["test_conf"])
    ap = evaluate(today, run.folder / "best_ckpt.pth").ap
    assert f"best AP was {ap:.4f}" in result.stderr
    earlier, last = (row["ap"] for row in learnt.rows("ap"))
    assert earlier < 0.1
    assert last > 0.25
    if way in ("corrected labels", "other thresholds"):
        assert ap < last - 0.05
    else:
        assert ap == pytest.approx(last, abs=0.01)


@pytest.mark.cuda
def test_a_checkpoint_from_a_gpu_holds_only_cpu_tensors(run, cli):
    assert cli(*run.words("max_epoch=1 device=cuda")).returncode == 0
    places = set()
    torch.load(
        run.folder / "latest_ckpt.pth", map_location=lambda storage, place: places.add(place) or storage
    )
    assert places == {"cpu"}


def test_a_best_checkpoint_is_kept_once_whenever_ap_is_measured_in_another_way(run, cli):
    assert cli(*run.words("max_epoch=1 batch_size=16")).returncode == 0
    first = (run.folder / "best_ckpt.pth").read_bytes()
    for change, kept in [
        ("hsv_prob=0", 0),
        ("test_size=96", 1),
        ("max_epoch=2", 1),
        ("max_epoch=2 nmsthre=0.3", 2),
    ]:
        assert cli(*run.words(f"max_epoch=1 batch_size=16 --resume {change}")).returncode == 0
        assert len([*run.folder.glob("best_?_ckpt.pth")]) == kept
    assert (run.folder / "best_1_ckpt.pth").read_bytes() == first
    assert run.checkpoint("best")["settings"]["nmsthre"] == 0.3


def test_what_was_typed_wins_over_the_file_in_every_later_resume(run, cli):
    words = run.words("max_epoch=1 lr=0.002 flip_prob=0 gain=3", "lr = 0.5\nflip_prob = 0.5\ngain = 1")
    assert cli(*words).returncode == 0
    place = [f"output_dir={run.root}", f"exp_name={run.name}", "data_num_workers=0", "report=false"]
    for typed in (["max_epoch=2", "flip_prob=0.25"], ["max_epoch=3"]):
        result = cli(*words[:3], *place, *typed, "--resume")
        assert result.returncode == 0, result.stderr
        assert run.settings()["lr"] == 0.002
        assert run.settings()["gain"] == 3
        assert run.settings()["flip_prob"] == 0.25
