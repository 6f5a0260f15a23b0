"""Launching, stopping and watching, for the command line and for a caller's own process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from detector import distributed
from detector.errors import RunError, SettingError, Stopped
from detector.runtime import launch
from detector.runtime.faults import explained_faults
from detector.runtime.ownership import as_command
from detector.runtime.process_group import LAUNCHER_PID, init_distributed
from detector.runtime.signals import StopRequests
from detector.runtime.watchdog import Watchdog
from tests.processes import CONTEXT, rank_environments, wait_until
from tests.runtime import pretend


@pytest.fixture
def exits(monkeypatch):
    """The statuses with which the process would have been ended."""
    statuses = []
    monkeypatch.setattr(os, "_exit", statuses.append)
    return statuses


def test_windows_refuses_several_ranks_and_runs_one_without_a_group(monkeypatch):
    pretend.windows(monkeypatch)
    with pytest.raises(SettingError, match="on Windows only one"):
        launch.launch(["train"], 2)
    for name, value in rank_environments(2)[0].items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SettingError, match="on Windows only one"), init_distributed("cpu", None, Watchdog(1)):
        pass
    monkeypatch.setenv("WORLD_SIZE", "1")
    with init_distributed("cpu", None, Watchdog(1)):
        assert not distributed.is_active()


@pytest.mark.parametrize("status", [0xC0000005, 0xC0000005 - 2**32, 255])
def test_a_crash_status_is_not_taken_for_a_signal(status):
    outcome = launch._outcome({1: status})
    assert isinstance(outcome, RunError)
    assert f"Rank 1 crashed with status 0x{status % 2**32:X}" in str(outcome)
    assert isinstance(launch._outcome({1: 128 + signal.SIGTERM}), Stopped)


def _be_a_rank(environment, joined):
    os.environ.update(environment)
    with init_distributed("cpu", None, Watchdog(5)):
        time.sleep(0.5)
        joined.set()
        time.sleep(120)


def test_a_rank_lives_as_long_as_its_launcher_which_need_not_be_its_parent():
    launcher, joined = (
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE),
        CONTEXT.Event(),
    )
    environment = rank_environments(1)[0] | {LAUNCHER_PID: str(launcher.pid)}
    rank = CONTEXT.Process(target=_be_a_rank, args=(environment, joined), daemon=True)
    rank.start()
    wait_until(lambda: joined.is_set() or not rank.is_alive())
    assert rank.is_alive()
    launcher.communicate(b"\n")
    rank.join(60)
    assert rank.exitcode == 1


def test_ranks_on_one_gpu_are_told_so():
    with pytest.raises(RunError, match="CUDA_VISIBLE_DEVICES"), explained_faults(Watchdog(1)):
        raise RuntimeError(
            "ncclInvalidUsage: Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 0"
        )


def test_a_stall_is_reported_once_to_a_library_call_under_a_limit_set_later(logs, exits):
    watchdog = Watchdog(30)
    with watchdog.watching():
        for count, stage in enumerate(["loading", "saving"], 1):
            watchdog.enter(stage)
            watchdog.minutes = 0.001  # Only now, or the stage before the first could be the one to stall.
            wait_until(lambda count=count: len(logs) >= count, seconds=30)
            time.sleep(0.2)
            assert len(logs) == count
            assert f"stalled for 0.001 minutes while {stage}" in logs[-1]
    assert not exits


def test_a_stall_ends_a_command(exits):
    with as_command(), Watchdog(0.001).watching():
        wait_until(lambda: exits, seconds=30)
    assert exits == [1]


def test_a_second_ctrl_c_interrupts_a_library_call_and_ends_a_command(exits):
    with StopRequests().listening():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert not exits
        with as_command(), pytest.raises(KeyboardInterrupt):  # Only because the stand-in for exit returns.
            signal.raise_signal(signal.SIGINT)
    assert exits == [130]


def test_a_script_without_a_main_guard_is_told_so(shapes, tmp_path):
    (script := tmp_path / "unguarded.py").write_text(
        "import sys\n"
        "import detector\n"
        "from detector.exp import Nano\n"
        "exp = Nano().update(data_dir=sys.argv[1], width=0.0625, input_size=64, max_epoch=1, device='cpu')\n"
        "detector.train(exp.update(data_num_workers=1, worker_start_method='spawn'))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        [sys.executable, script, shapes],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 1
    assert f"imports {script}" in result.stderr.splitlines()[-1]
    assert 'if __name__ == "__main__":' in result.stderr.splitlines()[-1]
    assert result.stderr.count("Traceback") == 1
