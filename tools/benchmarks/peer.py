"""The reference's side of the comparison, run in its own environment.

Its trainer needs CUDA, so a short loop here calls its loader, model, loss and EMA.
"""

import argparse
import json
import os
from collections.abc import Callable

import cv2
import torch
import workloads
from workloads import Figures
from yolox.config import YoloxConfig
from yolox.data import DataPrefetcher
from yolox.utils import ModelEMA

# As its own train command does.
cv2.setNumThreads(0)


def configuration(args: argparse.Namespace, model: str) -> YoloxConfig:
    config = YoloxConfig.get_named_config(f"yolox_{model}")
    config.data_dir, config.train_ann, config.train_img_dir = (
        str(args.data),
        "instances_val2017.json",
        "val2017",
    )
    if (converted := args.data / "annotations/instances_train.json").exists():  # By `detector convert`.
        config.train_ann, config.train_img_dir = converted.name, "images/train"
        config.num_classes = len(json.loads(converted.read_text())["categories"])
    # Its default of four would crowd a small CPU.
    config.data_num_workers = max(os.cpu_count() // 8, 1) if args.workers is None else args.workers
    return config


def training_loader(args: argparse.Namespace, config: YoloxConfig) -> torch.utils.data.DataLoader:
    config.input_size = args.size, args.size
    return config.get_data_loader(args.batch, is_distributed=False)


def training(args: argparse.Namespace) -> Figures:
    config, on_gpu = configuration(args, args.model), args.device == "cuda"
    torch.backends.cudnn.benchmark = True
    model = config.get_model().to(args.device)
    optimizer, ema = config.get_optimizer(args.batch), ModelEMA(model, 0.9998)
    scaler = torch.amp.GradScaler(enabled=on_gpu)
    loader, clock = training_loader(args, config), workloads.StepClock(args)
    next_batch: Callable = DataPrefetcher(loader).next if on_gpu else iter(loader).__next__
    while True:
        images, targets = next_batch()[:2]
        with torch.autocast(args.device, torch.float16, enabled=on_gpu):
            total = model(images, targets)["total_loss"]
        optimizer.zero_grad()
        scaler.scale(total).backward()
        scaler.step(optimizer)
        scaler.update()
        ema.update(model)
        if clock.tick():
            return clock.figures()


if __name__ == "__main__":
    workloads.run_one(training=training)
