"""A small model that detects things in any picture, and pictures and videos to show it."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import torch

from detector.checkpoint import Checkpoint, save_checkpoint
from detector.models import build_model
from detector.models.yolox import Architecture
from detector.tasks import Skeleton, task_named

CLASSES = ("cat", "süß <&>", "traffic light")
SETTINGS = {"depth": 0.33, "width": 0.0625, "backbone": "cspdarknet", "input_size": (64, 96), "nmsthre": 0.5}
TASKS = {
    name: task_named(name, Skeleton.of(["nose", "left_ear", "right_ear"], edges=[(0, 1), (0, 2)]))
    for name in ("rotated", "keypoints", "masks")
}


def picture(seed=0, size=(90, 120)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)


def write_picture(path, seed=0, size=(90, 120)):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, picture(seed, size))[1].tobytes())
    return path


def write_video(path, frames, rate=12):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def read_video(path):
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (read := capture.read())[0]:
        frames.append(read[1])
    return frames, capture.get(cv2.CAP_PROP_FPS)


def write_checkpoint(path, *, bare=False, **changes):
    """`bare` is YOLOX's kind, which has only weights."""
    if bare:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": _checkpoint().model}, path)
    else:
        save_checkpoint(replace(_checkpoint(), **changes), path)
    return path


def small_network():
    model = build_model(Architecture(SETTINGS["depth"], SETTINGS["width"]), len(CLASSES))
    model.load_state_dict(_checkpoint().model)
    return model


def write_task_checkpoint(path, name):
    """The small model with the branch of a task, whose shapes differ from anchor to anchor."""
    model = small_network()
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        branch = TASKS[name].branch(model.head)
        for parameter in branch.preds.parameters():
            parameter.normal_(std=0.5)
        for module in branch.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        images = np.stack([picture(seed, SETTINGS["input_size"]) for seed in range(8)])
        branch(model.eval().backbone(torch.from_numpy(images).permute(0, 3, 1, 2).float()))
    model.add_module("shapes", branch)
    return write_checkpoint(path, model=model.state_dict(), task=TASKS[name])


def large_boxes(weights=None):
    """The small model's weights, with boxes so large that those of neighbouring anchors nearly coincide."""
    weights = dict(weights or _checkpoint().model)
    for key in (f"head.reg_preds.{level}.bias" for level in range(3)):
        weights[key] = weights[key] + torch.tensor([0, 0, 1.3, 1.3])
    return weights


def assert_same(found, expected, pixels=0.02):
    """Detections whose scores all but tie may come in either order."""
    assert len(found.scores) == len(expected.scores) > 0
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    alike = (
        (found.labels[:, None] == expected.labels)
        & (abs(found.scores[:, None] - expected.scores) <= 1e-4)
        & (abs(found.boxes[:, None] - expected.boxes).max(axis=2) <= pixels)
    )
    assert alike.any(axis=0).all()
    assert alike.any(axis=1).all()


@cache
def _checkpoint():
    """Random weights, with BatchNorm fitted to the pictures so that the scores differ from anchor to anchor."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = build_model(Architecture(SETTINGS["depth"], SETTINGS["width"]), len(CLASSES))
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(0.3)  # Nearly linear, so that rounding errors do not grow with depth.
        model.head.initialize_biases(0.45)
        model.head.initialize_boxes(24)
        for layer in (*model.head.cls_preds, *model.head.obj_preds):
            layer.weight *= 5
        images = np.stack([picture(seed, SETTINGS["input_size"]) for seed in range(32)])
        model(torch.from_numpy(images).permute(0, 3, 1, 2).float())
    return Checkpoint(model.state_dict(), CLASSES, model.pixels, SETTINGS)
