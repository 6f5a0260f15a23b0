"""Stands in for the functions that YOLOX's inference scripts call before and after the network."""

import copy
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision import ops

from detector.boxes import iou, to_centres, to_corners
from detector.compat.stock.arguments import unknown_argument
from detector.drawing import draw_labelled
from detector.errors import DataError
from detector.images import Image
from detector.models.blocks import ConvUnit, eval_mode
from detector.models.grid import Grid, decode, split
from detector.pixels import PixelFormat
from detector.standalone import letterbox, letterbox_ratio

Floats = NDArray[np.floating[Any]]

CHANNELS_FIRST = (2, 0, 1)
_SIDE_FOR_COUNTING = 64


def preproc(img: Image, input_size: Sequence[int], *values: Any, **named: Any) -> tuple[Floats, float]:
    """Letterbox a BGR image, and return it as fp32 (3, height, width) with the factor that it was scaled by.

    `preproc(img, size, swap)` keeps BGR 0–255. 2021's `preproc(img, size, mean, std, swap)` gives normalised RGB.
    """
    old = "mean", "std", "swap"
    for name in named:
        if name not in old:
            raise unknown_argument("preproc", name, old)
    is_old = len(values) > 1 or "mean" in named or "std" in named
    given = dict(zip(old if is_old else ["swap"], values, strict=False), **named)
    pixels = normalised_rgb(given.get("mean"), given.get("std")) if is_old else PixelFormat()
    inputs = network_input(img, input_size, pixels, given.get("swap", CHANNELS_FIRST))
    return inputs, letterbox_ratio(img.shape, input_size)


def normalised_rgb(mean: Sequence[float] | None, std: Sequence[float] | None) -> PixelFormat:
    """Return the pixel format of 2021, which is RGB on a 0–1 scale even without a mean and a deviation."""

    def three(values: Sequence[float] | None, neutral: float) -> tuple[float, ...]:
        red, green, blue = [neutral] * 3 if values is None else values
        return float(red), float(green), float(blue)

    return PixelFormat("rgb", three(mean, 0), three(std, 1))


def network_input(image: Image, size: Sequence[int], pixels: PixelFormat, swap: Sequence[int]) -> Floats:
    """Letterbox a BGR image into this pixel format. `swap` orders the axes of (height, width, 3)."""
    if np.shape(image)[2:] != (3,):
        found = (
            "None, as cv2.imread gives for a file that it cannot read" if image is None else np.shape(image)
        )
        raise DataError(f"The image must be a BGR array of (height, width, 3), but is {found}.")
    canvas = int(size[0]), int(size[1])
    padded = torch.from_numpy(letterbox(np.ascontiguousarray(image, np.uint8), canvas, canvas))
    converted = pixels.convert(padded.permute(CHANNELS_FIRST)).permute(1, 2, 0)
    return converted.permute(*swap).contiguous().numpy()


def postprocess(
    prediction: Tensor,
    num_classes: int,
    conf_thre: float = 0.7,
    nms_thre: float = 0.45,
    class_agnostic: bool = False,
) -> list[Tensor | None]:
    """Turn a (batch, anchors, 5 + classes) decoded output into each image's detections, or None if it has none.

    The rows are x1, y1, x2, y2, objectness, class probability and class, best first. Trackers read the two factors
    of the score apart, and our own `postprocess` keeps only their product.
    """
    detections: list[Tensor | None] = []
    for output in prediction:
        centres, objectness, classes = split(output.float())
        probability, label = classes[:, :num_classes].max(dim=1, keepdim=True)
        rows = torch.cat([to_corners(centres), objectness, probability, label], dim=1)
        rows = rows[rows[:, 4] * rows[:, 5] >= conf_thre]
        groups = torch.zeros_like(rows[:, 6]) if class_agnostic else rows[:, 6]
        kept = ops.batched_nms(rows[:, :4], rows[:, 4] * rows[:, 5], groups, nms_thre)
        detections.append(rows[kept].to(prediction.dtype) if len(kept) else None)
    return detections


def demo_postprocess(outputs: Floats, img_size: Sequence[int], p6: bool = False) -> Floats:
    """Decode the boxes of an exported model's (batch, anchors, 5 + classes) output in place, and return it."""
    grid = Grid.of(img_size, (8, 16, 32, 64) if p6 else (8, 16, 32), torch.device("cpu"))
    outputs[..., :4] = decode(torch.from_numpy(outputs), grid.anchors).numpy()
    return outputs


def nms(boxes: Floats, scores: Floats, nms_thr: float) -> list[int]:
    """Return the indices of the corner boxes that NMS keeps, best first. A box includes its last row and column."""
    inclusive = np.asarray(boxes, np.float64) + np.array([0, 0, 1, 1])
    return ops.nms(torch.tensor(inclusive), torch.tensor(scores, dtype=torch.float64), nms_thr).tolist()


def multiclass_nms(
    boxes: Floats, scores: Floats, nms_thr: float, score_thr: float, class_agnostic: bool = True
) -> Floats | None:
    """Turn (n, 4) corner boxes and (n, classes) scores into rows of x1, y1, x2, y2, score and class, or None.

    With `class_agnostic`, a box has only its best class and suppresses boxes of any. Otherwise each class goes alone.
    """
    if class_agnostic:
        labellings = [scores.argmax(axis=1)]
    else:
        labellings = [np.full(len(boxes), label) for label in range(scores.shape[1])]
    groups = []
    for labels in labellings:
        rows = np.column_stack([boxes, scores[np.arange(len(boxes)), labels], labels])
        rows = rows[rows[:, 4] > score_thr]
        groups.append(rows[nms(rows[:, :4], rows[:, 4], nms_thr)])
    detections = np.concatenate(groups)
    return detections if len(detections) else None


def bboxes_iou(bboxes_a: Tensor, bboxes_b: Tensor, xyxy: bool = True) -> Tensor:
    """Return the (n, m) IoUs of (n, 4) and (m, 4) boxes: corners, or without `xyxy` centres and sizes."""
    if bboxes_a.shape[1] != 4 or bboxes_b.shape[1] != 4:
        raise IndexError(f"Boxes must have 4 columns, not {bboxes_a.shape[1]} and {bboxes_b.shape[1]}.")
    if not xyxy:
        bboxes_a, bboxes_b = to_corners(bboxes_a), to_corners(bboxes_b)
    return iou(bboxes_a[:, None], bboxes_b[None])


def xyxy2xywh(bboxes: Any) -> Any:
    """Convert (n, 4) corner boxes to left, top, width and height in place, and return them."""
    bboxes[:, 2:4] -= bboxes[:, :2]
    return bboxes


def xyxy2cxcywh(bboxes: Any) -> Any:
    """Convert (n, 4) corner boxes to centre x, centre y, width and height in place, and return them."""
    bboxes[:, :4] = to_centres(bboxes[:, :4])
    return bboxes


def vis(
    img: Image,
    boxes: Any,
    scores: Any,
    cls_ids: Any,
    conf: float = 0.5,
    class_names: Sequence[str] | None = None,
) -> Image:
    """Draw the boxes that score at least `conf` onto the image itself, in our style, and return it."""
    shown = [i for i in range(len(boxes)) if scores[i] >= conf]
    corners = [[float(edge) for edge in boxes[i][:4]] for i in shown]
    labels = [int(cls_ids[i]) for i in shown]
    if class_names is None:
        class_names = [str(label) for label in range(max(labels, default=0) + 1)]
    img[:] = draw_labelled(img, corners, labels, class_names, [float(scores[i]) for i in shown])
    return img


def fuse_model(model: nn.Module) -> nn.Module:
    """Fold BatchNorm into the convolutions of the model itself, and return it."""
    with eval_mode(model), torch.no_grad():
        for unit in [module for module in model.modules() if isinstance(module, ConvUnit)]:
            unit.fuse()
    return model


def get_model_info(model: nn.Module, tsize: Sequence[int]) -> str:
    """Return a line with the model's parameters, and the operations of its convolutions at this (height, width)."""
    weights = list(model.parameters())
    # The counter is slow to import, and few programs need it.
    counter = import_module("torch.utils.flop_counter").FlopCounterMode(display=False)
    with torch.no_grad():
        twin = copy.deepcopy(model).eval()
        with counter:
            twin(weights[0].new_zeros(1, 3, _SIDE_FOR_COUNTING, _SIDE_FOR_COUNTING))
    operations = counter.get_total_flops() * tsize[0] * tsize[1] / _SIDE_FOR_COUNTING**2
    return f"Params: {sum(map(Tensor.numel, weights)) / 1e6:.2f}M, Gflops: {operations / 1e9:.2f}"
