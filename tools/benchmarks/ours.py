"""Our side of the comparison. Training goes through the same functions as the command."""

import argparse
import json
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import workloads
from workloads import Figures

import detector
from detector.data import DataPrefetcher
from detector.data.prefetcher import map_tensors
from detector.engine.loader import TrainLoader
from detector.engine.schedule import Schedule
from detector.errors import Stopped
from detector.exp import Exp, get_exp
from detector.exp.parse import parse_overrides
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.runtime.session import session
from detector.runtime.watchdog import Watchdog
from detector.structures import Batch

CPU = torch.device("cpu")


def experiment(args: argparse.Namespace) -> Exp:
    exp = get_exp(name=args.model).update(
        input_size=args.size,
        multiscale_range=0,
        batch_size=args.batch,
        device=args.device,
        data_num_workers=args.workers,
        data_dir=args.data,
        seed=0,
        recipe="yolox",
    )
    return exp.update(**parse_overrides(args.settings))


def loading(args: argparse.Namespace) -> Figures:
    exp = experiment(args).update(data_num_workers=0, num_threads=1)
    if args.mixup:
        exp.update(enable_mixup=True, degrees=10)
    with session("cpu", None, Watchdog(exp.stall_minutes)):
        run = resolve(exp, Start(), CPU)
        torch.set_num_threads(run.exp.num_threads)
        plan = Schedule(run.exp, sum(map(len, run.train.values())) // args.batch).plan
        return workloads.time_batches(TrainLoader(run.exp, run.train, CPU).host_batches(plan, 0), args)


def training(args: argparse.Namespace) -> Figures:
    from detector.engine.trainer import Trainer  # noqa: PLC0415 (a loader's memory is measured without it)

    clock, train_on = workloads.StepClock(args), Trainer._train_on

    def timed_step(trainer: Trainer, batches: list[Batch]) -> None:
        train_on(trainer, batches)
        if clock.tick():
            raise Stopped(signal.SIGTERM)

    Trainer._train_on = timed_step
    if args.no_prefetch:
        DataPrefetcher.__iter__ = copy_when_needed
    with tempfile.TemporaryDirectory() as folder:
        exp = experiment(args).update(
            train_ann="instances_val2017.json",
            train_images="val2017",
            val_images="val2017",
            cache="off",
            output_dir=folder,
            compile=args.compile,
            print_interval=max(args.steps // 2, 1),
        )
        with suppress(Stopped):
            detector.train(exp)
        last_row = json.loads(Path(folder, exp.exp_name, "metrics.jsonl").read_text().splitlines()[-1])
    return clock.figures() | {"data_wait": last_row["data_wait"]}


def copy_when_needed(prefetcher: DataPrefetcher):
    for batch in prefetcher.loader:
        yield map_tensors(lambda tensor: tensor.to(prefetcher.device), batch)


if __name__ == "__main__":
    workloads.run_one(loading=loading, training=training)
