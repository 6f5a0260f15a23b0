"""Real processes for tests. They fork from a server that has imported torch, which saves seconds on each."""

import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from detector.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["detector.cli.train", "detector.cli.eval", "torch._dynamo", "pytest"])


def rank_environments(ranks):
    """What a launcher would tell each rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return [{k: str(v) for k, v in (shared | {"RANK": r, "LOCAL_RANK": r}).items()} for r in range(ranks)]


def on_ranks(ranks, function, *args):
    """The results of `function(*args)` on each rank of a gloo group."""
    jobs = [(environment, function, args) for environment in rank_environments(ranks)]
    with CONTEXT.Pool(ranks) as pool:
        return pool.starmap_async(_in_group, jobs, chunksize=1).get(timeout=180)


def _in_group(environment, function, args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    result = function(*args)
    dist.barrier()
    dist.destroy_process_group()
    return result


class Command:
    """`detector <words>` in a process group of its own, with its output in the file `log`."""

    def __init__(self, words, log, environment=None, prepare=None):
        self.log = log
        log.touch()
        arguments = [str(word) for word in words], log, {**os.environ, **(environment or {})}, prepare
        self.process = CONTEXT.Process(target=_run_command, args=arguments)
        self.process.start()

    @classmethod
    def as_ranks(cls, ranks, words, folder):
        return [cls(words, folder / f"rank{r}.log", each) for r, each in enumerate(rank_environments(ranks))]

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output, self.output

    def wait(self, seconds=180):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def _run_command(words, log, environment, prepare):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    if prepare:
        prepare()
    main(words)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def hang():
    """Block this process, and let the watchdog's waits pass in no time."""
    wait = threading.Event.wait

    def hurried(event, timeout=None):
        return wait(event, 0 if threading.current_thread().name == "watchdog" else timeout)

    threading.Event.wait = hurried
    time.sleep(600)


def all_gone(processes):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(running, processes))
