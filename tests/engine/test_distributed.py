import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.engine.runs import in_loss, signal_at
from tests.processes import Command, all_gone, rank_environments, wait_until

TRAIN_SCRIPT = Path(__file__).parents[2] / "tools/train.py"

# Each rank notes what it trains on, and saves its own weights whenever the model is used.
WITNESS = """
        unrepeatable = False
        def __init__(self):
            random.seed(os.getpid())
        def get_random_size(self, epoch, rng):
            return (random.choice([64, 96, 128]),) * 2 if self.unrepeatable else super().get_random_size(epoch, rng)
        def get_model(self):
            torch.manual_seed(os.getpid())
            model, seen = super().get_model(), []
            def note(module, inputs):
                if module.training:
                    seen.append(inputs[0].clone())
                    path = f"{self.output_dir}/{self.exp_name}-{distributed.rank()}.pt"
                    torch.save({"seen": seen, "weights": model.state_dict()}, path)
            model.register_forward_pre_hook(note)
            return model
"""


def train_on(ranks, run, settings="", exp=None):
    commands = Command.as_ranks(ranks, run.words(settings, exp), run.root)
    return [command.wait() for command in commands], "".join(command.output for command in commands)


def witnessed(run, rank):
    return torch.load(run.root / f"{run.name}-{rank}.pt")


def test_ranks_share_sizes_and_weights_but_no_samples(run):
    statuses, output = train_on(
        2, run, "seed=none unrepeatable=true multiscale_interval=1 max_epoch=3 no_aug_epochs=0", WITNESS
    )
    assert statuses == [0, 0], output
    mine, yours = witnessed(run, 0), witnessed(run, 1)
    assert [images.shape for images in mine["seen"]] == [images.shape for images in yours["seen"]]
    assert len({images.shape for images in mine["seen"]}) > 1
    samples = [image.numpy().tobytes() for images in mine["seen"] + yours["seen"] for image in images]
    assert len(set(samples)) == len(samples) == 18 * 4
    torch.testing.assert_close(mine["weights"], yours["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("settings", ["", "buckets=aspect re_prob=1"])
def test_a_run_resumes_on_other_ranks_with_the_same_batches(run, other_run, cli, settings):
    cli(*other_run.words(settings, WITNESS))
    stop = signal_at(5)
    assert cli(*run.words(settings, stop)).returncode == 143
    statuses, output = train_on(2, run, f"{settings} --resume", WITNESS)
    assert statuses == [0, 0], output
    for rank in range(2):
        expected = [images[rank::2] for images in witnessed(other_run, 0)["seen"][5:]]
        torch.testing.assert_close(witnessed(run, rank)["seen"], expected, rtol=0, atol=0)


def test_a_signal_to_one_of_three_ranks_stops_all_and_resuming_is_exact(run, other_run):
    stop = in_loss("calls == 2 and distributed.rank() == 1 and os.kill(os.getpid(), signal.SIGUSR1)")
    assert train_on(3, run, "batch_size=6 accumulate=2", stop)[0] == [128 + signal.SIGUSR1] * 3
    assert run.checkpoint()["step"] == 2
    for each in (run, other_run):
        assert train_on(3, each, "batch_size=6 accumulate=2 --resume")[0] == [0] * 3
    run.assert_same_as(other_run)


def test_class_weights_do_not_make_ddp_look_for_unused_weights(run):
    """That search walks the graph and adds a collective in every step."""
    watch = """
        def __init__(self):
            wrapper = torch.nn.parallel.DistributedDataParallel
            forward = wrapper.forward
            def telling(self, *inputs):
                print(f"searching: {self.find_unused_parameters}", flush=True)
                return forward(self, *inputs)
            wrapper.forward = telling
    """
    statuses, output = train_on(2, run, "max_epoch=1 class_loss_weights=1,2,3,4", watch)
    assert statuses == [0, 0], output
    assert "searching: False" in output
    assert "searching: True" not in output


def test_no_wrapper_outlives_the_process_group(run):
    """Otherwise a rank can hang at its very end, now and then."""
    watch = """
        def __init__(self):
            import gc
            destroy = torch.distributed.destroy_process_group
            def counting():
                wrappers = [o for o in gc.get_objects() if type(o) is torch.nn.parallel.DistributedDataParallel]
                print(f"{len(wrappers)} wrappers are left", flush=True)
                destroy()
            torch.distributed.destroy_process_group = counting
    """
    statuses, output = train_on(2, run, "max_epoch=1", watch)
    assert statuses == [0, 0], output
    assert output.count("0 wrappers are left") == 2, output


def test_a_non_finite_step_on_one_rank_is_skipped_on_all(run):
    poison = in_loss(
        "terms['obj'] = terms['obj'] + (float('inf') if calls == 2 and distributed.rank() else 0)"
    )
    assert train_on(2, run, "max_epoch=1", WITNESS + poison)[0] == [0, 0]
    assert run.rows("loss")[-1]["skipped"] == 1
    torch.testing.assert_close(witnessed(run, 0)["weights"], witnessed(run, 1)["weights"], rtol=0, atol=0)


def test_rank_groups_read_their_own_sources_in_lockstep(run, other_run, shapes, renamed_shapes):
    settings = f"sources={shapes},{renamed_shapes} rank_groups=true buckets=boxes max_epoch=1 print_interval=1 --resume"
    stop = signal_at(3)
    assert train_on(2, run, settings, stop)[0] == [143, 143]
    statuses, output = train_on(4, run, settings)
    assert statuses == [2] * 4
    assert output.count("only at the same world size") == 1
    for each in (run, other_run):
        assert train_on(2, each, settings)[0] == [0, 0]
    assert all(list(row["sources"]) == ["shapes", "renamed"] for row in run.rows())
    run.assert_same_as(other_run)
    assert train_on(2, run, f"{settings} max_epoch=2 multiscale_interval=1", WITNESS)[0] == [0, 0]
    mine, yours = ([images.shape for images in witnessed(run, rank)["seen"]] for rank in range(2))
    assert mine == yours


def test_one_failing_rank_stops_the_launcher_with_its_own_traceback(run, tmp_path):
    command = Command(
        run.words("-d 2", in_loss("calls == 2 and distributed.rank() and 1 / 0")), tmp_path / "log"
    )
    assert command.wait() == 1
    assert command.output.count("Traceback") == 1
    assert "ZeroDivisionError" in command.output


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL])
def test_the_launcher_passes_signals_on_and_no_process_outlives_it(run, tmp_path, number):
    command = Command(
        run.words("-d 2 max_epoch=999 checkpoint_epochs=999 eval_interval=999 data_num_workers=1"),
        tmp_path / "log",
    )
    command.wait_for("step 6/")
    descendants = command.children()
    assert len(descendants) == 4
    os.kill(command.process.pid, number)
    assert command.wait() == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: all_gone(descendants), seconds=20)
    assert (run.folder / "latest_ckpt.pth").exists() == (number != signal.SIGKILL)


def test_yoloxs_machine_flags_train_as_two_machines(run, tmp_path):
    url = f"tcp://127.0.0.1:{rank_environments(1)[0]['MASTER_PORT']}"
    flags = f"max_epoch=1 -d 1 --num_machines 2 --dist-url {url} --dist-backend gloo --machine_rank"
    machines = [Command(run.words(f"{flags} {rank}"), tmp_path / f"log{rank}") for rank in range(2)]
    assert [machine.wait() for machine in machines] == [0, 0], machines[0].output
    assert run.checkpoint()["training"]["world_size"] == 2


def test_torchrun_restarts_the_job_when_a_worker_is_killed(run, other_run, tmp_path):
    port, logs = rank_environments(1)[0]["MASTER_PORT"], [tmp_path / f"agent{n}.log" for n in range(2)]
    marker = tmp_path / "killed"
    die = in_loss(
        f"calls == 8 and distributed.rank() and not os.path.exists({str(marker)!r}) and "
        f"(open({str(marker)!r}, 'w'), os.kill(os.getpid(), signal.SIGKILL))"
    )
    # On the second attempt rank 0 is late, so rank 1 finds only its dead predecessor's address.
    die += f"""
        def __init__(self):
            time.sleep(3 * (os.path.exists({str(marker)!r}) and os.environ["RANK"] == "0"))
    """
    torchrun = "-m torch.distributed.run --nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-id job"
    torchrun += " --local-addr 127.0.0.1"
    command = [
        sys.executable,
        *torchrun.split(),
        f"--rdzv-endpoint=127.0.0.1:{port}",
        TRAIN_SCRIPT,
        *run.words("", die)[1:],
    ]
    agents = []
    for log in logs:
        with log.open("w") as file:
            agents.append(psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT))
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0], logs[0].read_text()
    finally:
        for agent in agents:
            if agent.poll() is None:
                agent.kill()
    assert "after step 6" in (run.folder / "train_log.txt").read_text()
    train_on(2, other_run)
    run.assert_same_as(other_run)


def test_spawned_workers_give_the_same_run(run, other_run, cli):
    words = run.words(
        "max_epoch=1 data_num_workers=1 worker_start_method=spawn --cache ram", "flip_prob = 0.3"
    )
    result = subprocess.run(
        [sys.executable, TRAIN_SCRIPT, *words[1:]], cwd="/", capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    cli(*other_run.words("max_epoch=1 flip_prob=0.3"))
    run.assert_same_as(other_run)


def test_a_new_launch_does_not_take_over_an_old_run_and_unused_weights_are_no_obstacle(run):
    body = """
        def get_model(self):
            model = super().get_model()
            model.unused = torch.nn.Linear(4, 4)
            return model
    """
    assert train_on(2, run, "max_epoch=1", body)[0] == [0, 0]
    restarted = [each | {"TORCHELASTIC_RESTART_COUNT": "1"} for each in rank_environments(2)]
    commands = [Command(run.words("", body), run.root / "log", each) for each in restarted]
    assert [command.wait() for command in commands] == [2, 2]


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
def test_nccl_with_synchronised_batchnorm(run):
    statuses, output = train_on(2, run, "device=cuda sync_bn=true", WITNESS)
    assert statuses == [0, 0], output
    torch.testing.assert_close(witnessed(run, 0)["weights"], witnessed(run, 1)["weights"], check_device=False)
