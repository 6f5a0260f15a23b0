"""Kill training runs with SIGKILL at seeded random moments, resume them, and compare with an unbroken run.

    python tools/kill_and_resume.py --runs 50 [--ranks 2] [key=value ...]

Each run is killed twice, and continues each time with another number of loader workers. It passes if it ends
with the same weights, average, optimiser state and metrics as the unbroken run, bit for bit. Needs POSIX.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detector.cli import main as detector
from detector.datasets.synthetic import draw_shapes
from detector.runtime.watchdog import Watchdog

EPOCHS, FINAL_EPOCHS, STEPS_PER_EPOCH = 3, 1, 4
SETTINGS = (
    f"-n yolox-tiny -b 4 --resume width=0.0625 input_size=64 random_size=2,3 multiscale_interval=3 seed=1 "
    f"max_epoch={EPOCHS} no_aug_epochs={FINAL_EPOCHS} eval_interval=1 print_interval=3 enable_mixup=true "
    "degrees=10 test_conf=0.0001 device=cpu num_threads=1"
)
KINDS = ("checkpoint write", "evaluation", "mosaic switch", "any step")
CLOCKED = ("images_per_second", "data_wait")

# Forked from a server that has imported torch, each start takes a moment rather than seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["detector.cli.train", "torch._dynamo"])


class Moment(NamedTuple):
    kind: str
    count: int
    """Which occurrence of the kind's event."""
    delay: float


def draw_moment(kind: str, rng: random.Random) -> Moment:
    most = {"checkpoint write": 5, "evaluation": 3, "mosaic switch": 2, "any step": 6}[kind]
    return Moment(kind, rng.randint(1, most), rng.uniform(0, 0.005 if kind == "evaluation" else 0.08))


def arm(moment: Moment) -> None:
    """Have this process kill itself at the moment, having first written down its stage."""
    seen, stage = 0, "starting"
    switch = (EPOCHS - FINAL_EPOCHS) * STEPS_PER_EPOCH
    stages = {
        "evaluation": ("evaluating",),
        "mosaic switch": (f"computing step {switch},", f"computing step {switch + 1},"),
        "any step": ("computing step",),
    }

    def die() -> None:
        os.write(2, f"KILLED while {stage}\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

    def event(delay: float) -> None:
        nonlocal seen
        seen += 1
        if seen == moment.count and delay:
            threading.Timer(delay, die).start()
        elif seen == moment.count:
            die()

    def enter(watchdog: Watchdog, name: str, enter: Any = Watchdog.enter) -> None:
        nonlocal stage
        enter(watchdog, stage := name)
        if name.startswith(stages.get(moment.kind, ())):
            event(moment.delay)

    def on_file_operation(name: str, arguments: tuple[Any, ...]) -> None:
        nonlocal stage
        if name in ("os.link", "os.rename", "os.remove") and "_ckpt.pth" in str(arguments[0]):
            stage = "writing a checkpoint"
            event(0)

    Watchdog.enter = enter
    if moment.kind == "checkpoint write":
        sys.addaudithook(on_file_operation)


def run_rank(words: list[str], environment: dict[str, str], moment: Moment | None, log: Path) -> None:
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    if moment:
        arm(moment)
    detector(words)


def attempt(words: list[str], ranks: int, log: Path, moment: Moment | None = None, victim: int = 0) -> None:
    """Start the ranks. If the victim is killed the others are too, as their launcher would see to."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
    processes = []
    for rank in range(ranks):
        environment = {
            k: str(v) for k, v in (group | {"RANK": rank, "LOCAL_RANK": rank}).items() if ranks > 1
        }
        arguments = words, environment, moment if rank == victim else None, log
        processes.append(PROCESSES.Process(target=run_rank, args=arguments))
        processes[-1].start()
    wait([processes[victim].sentinel])
    status = processes[victim].exitcode
    for process in processes:
        if status != 0:
            process.kill()
        process.join()
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"A run failed with status {status}:\n{log.read_text()}")


def outcome(folder: Path) -> dict[str, Any]:
    """All that a run leaves behind, but for timings."""
    latest, best = (torch.load(folder / f"{name}_ckpt.pth", weights_only=True) for name in ("latest", "best"))
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "deployed weights": latest["model"],
        "best weights": best["model"],
        "metrics": [{key: value for key, value in row.items() if key not in CLOCKED} for row in rows],
    } | {part: latest["training"][part] for part in ("raw_model", "updater", "timeline")}


def identical(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(identical(one[key], other[key]) for key in one)
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


def check(runs: int, ranks: int, seed: int, settings: Sequence[str], scratch: Path) -> bool:
    if not any(setting.startswith("sources") for setting in settings):
        data = draw_shapes(scratch / "shapes", train=4 * STEPS_PER_EPOCH - 1, val=24, size=64)
        settings = [f"data_dir={data}", *settings]

    def words(name: str, workers: int) -> list[str]:
        own = [f"output_dir={scratch}", f"exp_name={name}", f"data_num_workers={workers}"]
        return ["train", *SETTINGS.split(), *own, *settings]

    attempt(words("unbroken", 0), ranks, scratch / "unbroken.log")
    expected, passed, stages = outcome(scratch / "unbroken"), 0, Counter[str]()
    for run in range(runs):
        rng, name, log = random.Random(f"{seed}/{run}"), f"run{run}", scratch / f"run{run}.log"
        workers = rng.sample(range(3), 3)
        for kind in KINDS[run % len(KINDS)], rng.choice(KINDS):
            # Some tries save after every step, and others only after each epoch.
            often = [f"checkpoint_minutes={rng.choice([1e-9, 15])}"]
            victim = 0 if kind == "checkpoint write" else rng.randrange(ranks)
            attempt(words(name, workers.pop()) + often, ranks, log, draw_moment(kind, rng), victim)
        attempt(words(name, workers.pop()), ranks, log)

        kills = [line.split(",")[0] for line in log.read_text().splitlines() if line.startswith("KILLED")]
        stages.update(kill.split()[2] for kill in kills)
        found = outcome(scratch / name)
        faults = [f"{part} differ" for part in expected if not identical(expected[part], found[part])]
        faults += [] if kills else ["never killed"]
        passed += not faults
        print(f"run {run}: {', '.join(faults) or 'identical'} ({'; '.join(kills)})", flush=True)
    tally = ", ".join(f"{count} {stage}" for stage, count in stages.most_common())
    print(
        f"{passed} of {runs} runs on {ranks} rank(s) ended identical, after {stages.total()} kills: {tally}"
    )
    return passed == runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not check(args.runs, args.ranks, args.seed, args.settings, Path(temporary)))
