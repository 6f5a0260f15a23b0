"""Starting the ranks of one machine through torch's elastic launcher, as torchrun does."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from detector.errors import RunError, SettingError, Stopped, UsageError
from detector.runtime.process_group import LAUNCHER_PID, check_ranks
from detector.runtime.signals import STOP_SIGNALS


def launch(
    argv: Sequence[str], ranks: int, machines: int = 1, machine_rank: int = 0, url: str | None = None
) -> None:
    """Run `detector <argv>` as each of this machine's ranks, and end as they did."""
    check_ranks(ranks * machines)
    options = _alone() if machines == 1 else _among(machines, machine_rank, url)
    config = LaunchConfig(
        min_nodes=machines, max_nodes=machines, nproc_per_node=ranks, max_restarts=0, **options
    )
    os.environ[LAUNCHER_PID] = str(os.getpid())
    # A rank prints its own error, to which the launcher's account adds nothing.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for number in STOP_SIGNALS:
        signal.signal(number, _pass_on)
    try:
        elastic_launch(config, sys.executable)("-m", "detector", *argv)
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    except ChildFailedError as error:
        raise _outcome({rank: failure.exitcode for rank, failure in error.failures.items()}) from None


def _pass_on(number: int, frame: object) -> None:
    """Have the launcher hand the signal to its ranks. By itself it does not listen for SIGUSR1."""
    raise SignalException("stopped", signal.Signals(number))


def _alone() -> dict[str, Any]:
    return {
        "rdzv_backend": "c10d",
        "rdzv_endpoint": "127.0.0.1:0",
        "local_addr": "127.0.0.1",
        "run_id": uuid.uuid4().hex,
    }


def _among(machines: int, machine_rank: int, url: str | None) -> dict[str, Any]:
    address = urlsplit(url or "").netloc
    if not address.rpartition(":")[2].isdecimal():
        raise SettingError(
            f"Several machines need --dist-url tcp://HOST:PORT, naming machine 0, but got {url}."
        )
    if not 0 <= machine_rank < machines:
        raise SettingError(f"--machine_rank must be from 0 to {machines - 1}, but is {machine_rank}.")
    return {
        "rdzv_backend": "static",
        "rdzv_endpoint": address,
        "rdzv_configs": {"rank": machine_rank},
        "run_id": "detector",
    }


def _outcome(statuses: dict[int, int]) -> Exception:
    """Turn the failed ranks' exit statuses into the launcher's own error. It is silent if they have spoken."""
    for rank, status in statuses.items():
        if status == UsageError.exit_status:
            return UsageError()
        if status - 128 in signal.valid_signals():
            return Stopped(status - 128)
        if status > 128 or status < -signal.NSIG:  # Such as Windows' 0xC0000005, with or without a sign.
            return RunError(
                f"Rank {rank} crashed with status 0x{status & 0xFFFFFFFF:X}. Continue with `resume=True`."
            )
        if status < 0 and status != -signal.SIGTERM:
            return RunError(
                f"Rank {rank} was ended by {signal.Signals(-status).name}. SIGKILL usually means that the "
                "machine ran out of memory. Continue with `resume=True`."
            )
    return RunError()
