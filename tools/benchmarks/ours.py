"""Our side of the comparison. Training and evaluation go through the same functions as the commands."""

import argparse
import json
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import workloads
from workloads import Figures

from detector import evaluate, train
from detector.data import DataPrefetcher, InfiniteSampler
from detector.data.prefetcher import map_tensors
from detector.engine.data import TrainLoader
from detector.engine.model import use_machine
from detector.engine.trainer import Trainer
from detector.errors import Stopped
from detector.exp import Exp, get_exp
from detector.exp.recipes import DataStats
from detector.exp.resolve import from_recipe
from detector.losses import YOLOXLoss
from detector.models.grid import Grid
from detector.structures import Batch

CPU = torch.device("cpu")


def experiment(args: argparse.Namespace) -> Exp:
    return get_exp(name=args.model).update(
        recipe="yolox",
        data_dir=args.data,
        train_ann="instances_val2017.json",
        train_images="val2017",
        val_images="val2017",
        input_size=args.size,
        multiscale_range=0,
        batch_size=args.batch,
        cache="ram" if args.cache else None,
        device=args.device,
        data_num_workers=args.workers,
        seed=0,
    )


def sample(args: argparse.Namespace) -> Figures:
    exp = experiment(args)
    index = exp.get_data(args.data, ["train"]).splits["train"]
    with use_machine(exp, CPU):
        from_recipe(exp, DataStats(len(index)))
        dataset, indices = TrainLoader(exp, {"photos": index}, CPU).dataset, iter(InfiniteSampler(len(index)))
        return workloads.cpu_milliseconds_per_sample(lambda _: dataset[exp.input_size, next(indices), True])


def loss(args: argparse.Namespace) -> Figures:
    raw, targets = workloads.loss_inputs()
    counts, criterion = torch.full((16,), 30), YOLOXLoss()
    with use_machine(Exp(), CPU):
        return workloads.time_loss(
            raw, lambda: sum(criterion(raw, targets, counts, Grid.of((640, 640), (8, 16, 32), CPU)).values())
        )


def training(args: argparse.Namespace) -> Figures:
    clock, train_on = workloads.StepClock(args), Trainer._train_on

    def timed_step(trainer: Trainer, batch: Batch) -> None:
        train_on(trainer, batch)
        if clock.tick():
            raise Stopped(signal.SIGTERM)

    Trainer._train_on = timed_step
    if args.no_prefetch:
        DataPrefetcher.__iter__ = copy_when_needed
    with tempfile.TemporaryDirectory() as folder:
        exp = experiment(args).update(
            output_dir=folder, compile=args.compile, print_interval=max(args.steps // 2, 1)
        )
        with suppress(Stopped):
            train(exp)
        last_row = json.loads(Path(folder, exp.exp_name, "metrics.jsonl").read_text().splitlines()[-1])
    return clock.figures() | {"data_wait": last_row["data_wait"]}


def copy_when_needed(prefetcher: DataPrefetcher):
    for batch in prefetcher.loader:
        yield map_tensors(lambda tensor: tensor.to(prefetcher.device), batch)


def evaluation(args: argparse.Namespace) -> Figures:
    exp = get_exp(name="nano").update(data_dir=args.data, test_conf=workloads.CONFIDENCE, device="cpu")
    images = len(list(args.data.glob("val2017/*")))
    started = time.perf_counter()
    results = evaluate(exp, args.weights)
    return {"ms": 1000 * (time.perf_counter() - started) / images, "ap": results.ap}


if __name__ == "__main__":
    workloads.run_one(sample=sample, loss=loss, training=training, evaluation=evaluation)
