"""The reference's side of the comparison, run in its own environment.

Its trainer and evaluator need CUDA, so short loops here call its loader, model, loss, EMA and scorer.
"""

import argparse
import contextlib
import io
import json
import time
from collections.abc import Callable

import cv2
import torch
import workloads
import yolox.evaluators  # It imports these two on first use, which must not be timed.
import yolox.models  # noqa: F401
from pycocotools.cocoeval import COCOeval
from workloads import Figures
from yolox.config import YoloxConfig
from yolox.data import DataPrefetcher
from yolox.utils import ModelEMA, postprocess

# As its own train and eval commands do.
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
    if args.workers is not None:
        config.data_num_workers = args.workers
    return config


def training_loader(args: argparse.Namespace, config: YoloxConfig) -> torch.utils.data.DataLoader:
    config.input_size = args.size, args.size
    return config.get_data_loader(args.batch, is_distributed=False)


def loss(args: argparse.Namespace) -> Figures:
    head = configuration(args, "s").get_model().head
    raw, targets = workloads.loss_inputs()
    cells = torch.cat(
        [torch.cartesian_prod(*[torch.arange(640.0 / stride)] * 2).flip(1) for stride in head.strides]
    )
    strides = torch.cat([torch.full(((640 // stride) ** 2, 1), float(stride)) for stride in head.strides])

    def total() -> torch.Tensor:
        # Its loss takes decoded boxes, where ours decodes for itself.
        boxes = torch.cat([raw[..., :2] + cells, raw[..., 2:4].exp()], dim=2) * strides
        decoded = torch.cat([boxes, raw[..., 4:]], dim=2)
        grid = [cells[None, :, 0]], [cells[None, :, 1]], [strides.T]
        return head.get_losses(None, *grid, targets, decoded, [], dtype=raw.dtype)[0]

    return workloads.time_loss(raw, total)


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


@torch.no_grad()
def evaluation(args: argparse.Namespace) -> Figures:
    started = time.perf_counter()
    config = configuration(args, "nano")
    model = config.get_model().eval()
    model.load_state_dict(torch.load(args.weights, weights_only=True)["model"])
    evaluator, found = config.get_evaluator(args.batch, is_distributed=False), []
    for images, _, sizes, ids in evaluator.dataloader:
        outputs = postprocess(model(images), config.num_classes, workloads.CONFIDENCE, config.nmsthre)
        found += evaluator.convert_to_coco_format(outputs, sizes, ids)
    truth = evaluator.dataloader.dataset.coco
    truth.dataset.setdefault("info", {})
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(truth, truth.loadRes(found), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return {"ms": 1000 * (time.perf_counter() - started) / len(truth.imgs), "ap": scorer.stats[0]}


if __name__ == "__main__":
    workloads.run_one(loss=loss, training=training, evaluation=evaluation)
