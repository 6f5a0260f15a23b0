import os
import resource
import shutil
import signal
from functools import partial

import pytest
import torch

from tests.engine.runs import in_loss, stall_at
from tests.messages import assert_told
from tests.processes import Command, all_gone, wait_until


def last_line(text):
    assert "Traceback" not in text
    return text.splitlines()[-1]


def test_non_finite_steps_are_counted_and_a_streak_ends_the_run_untouched(run, cli):
    poison = in_loss("terms['obj'] = terms['obj'] * (float('nan') if calls == 2 or calls > 6 else 1)")
    result = cli(*run.words("max_epoch=5 max_skipped_steps=8 print_interval=1 keep_checkpoints=2", poison))
    assert result.returncode == 1
    assert_told(last_line(result.stderr), "8 steps", "step 14")
    assert str(run.data) in last_line(result.stderr)
    assert [row["skipped"] for row in run.rows("loss")][:8] == [0, 1, 1, 1, 1, 1, 2, 3]
    assert run.rows("loss")[1]["loss"] is None
    before, after = run.checkpoint("step_6"), run.checkpoint()
    assert after["step"] == 12
    for part in (
        lambda c: c["model"],
        lambda c: c["training"]["raw_model"],
        lambda c: c["training"]["updater"]["optimizer"],
    ):
        torch.testing.assert_close(part(after), part(before), rtol=0, atol=0)


def test_a_run_in_which_every_step_was_skipped_is_no_success(run, cli):
    result = cli(*run.words("max_epoch=1", in_loss("terms['obj'] = terms['obj'] * float('nan')")))
    assert result.returncode == 1
    assert "6 steps in a row" in result.stderr


def test_running_out_of_memory_names_the_remedy(run, cli):
    result = cli(*run.words("", in_loss("torch.empty(1 << 60, dtype=torch.uint8)")))
    assert result.returncode == 1
    assert "Out of memory while computing step 1" in last_line(result.stderr)
    assert "accumulate" in (run.folder / "train_log.txt").read_text().splitlines()[-1]


def limit_files(size):
    """No file may grow past this, which is how a full disk or a full /dev/shm looks to a writer."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, cli, tmp_path):
    cli(*run.words("max_epoch=1"))
    before = (run.folder / "latest_ckpt.pth").read_bytes()
    command = Command(run.words("--resume"), tmp_path / "log", prepare=partial(limit_files, len(before) // 2))
    assert command.wait() == 1
    assert "disk is full" in last_line(command.output)
    assert (run.folder / "latest_ckpt.pth").read_bytes() == before
    assert not list(run.folder.glob(".*partial"))
    assert cli(*run.words("--resume")).returncode == 0


def test_too_little_shared_memory_names_the_remedy(run, tmp_path):
    command = Command(run.words("data_num_workers=1"), tmp_path / "log", prepare=partial(limit_files, 30_000))
    assert command.wait() == 1
    assert "--shm-size" in last_line(command.output)


@pytest.mark.parametrize(
    ("victim", "start"), [("worker", "fork"), ("trainer", "fork"), ("trainer", "forkserver")]
)
def test_a_killed_process_takes_the_others_with_it(run, tmp_path, victim, start):
    command = Command(
        run.words(f"max_epoch=999 eval_interval=999 data_num_workers=2 worker_start_method={start}"),
        tmp_path / "log",
    )
    command.wait_for("step 6/")
    workers = command.children()
    os.kill(workers[0].pid if victim == "worker" else command.process.pid, signal.SIGKILL)
    assert command.wait() == (1 if victim == "worker" else -signal.SIGKILL)
    wait_until(lambda: all_gone(workers), seconds=20)
    assert victim == "trainer" or "lower data_num_workers" in last_line(command.output)


def test_a_stall_times_out_and_names_its_stage(run, tmp_path):
    command = Command(run.words("stall_minutes=7", stall_at(2)), tmp_path / "log")
    assert command.wait() == 1
    assert "stalled for 7 minutes" in command.output
    assert "computing step 2" in command.output


@pytest.mark.parametrize(("split", "lost", "status"), [("train", 1, 0), ("train", 3, 2), ("val", 1, 2)])
def test_images_that_go_bad_in_mid_run(run, cli, tmp_path, split, lost, status):
    run.data = shutil.copytree(run.data, tmp_path / "data")
    files = sorted(map(str, run.data.glob(f"{split}*/*.jpg")))[-lost:]
    result = cli(
        *run.words("data_num_workers=1 cache=off", in_loss(f"[os.truncate(file, 700) for file in {files}]"))
    )
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert result.stderr.count("stands in") == (lost if split == "train" else 0)
    assert files[0] in result.stderr


def test_the_loss_scale_coming_down_is_not_taken_for_divergence_in_a_short_run(run, cli):
    overflowing = in_loss('terms["obj"] = 1e4 * terms["obj"]')
    result = cli(*run.words("batch_size=22 precision=fp16", exp=overflowing))
    assert result.returncode == 0, result.stderr
    assert run.rows("skipped")[-1]["skipped"] == 2
    assert "loss nan" not in result.stderr
    assert "not finite" not in result.stderr
    assert "finding fp16's loss scale" in result.stderr


@pytest.mark.parametrize("poison", ['float("nan") * terms["obj"]', "(0 * raw.float().sum()).sqrt()"])
def test_under_fp16_a_real_fault_is_still_one(run, cli, poison):
    result = cli(
        *run.words("max_epoch=5 max_skipped_steps=3 precision=fp16", in_loss(f'terms["obj"] = {poison}'))
    )
    assert result.returncode == 1
    assert "not finite for" in last_line(result.stderr)
