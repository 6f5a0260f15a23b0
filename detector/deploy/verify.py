"""Checking an export by running it beside PyTorch."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from loguru import logger
from torch import Tensor
from torch.nn.functional import interpolate

from detector.boxes import iou
from detector.deploy.calibration import count_at
from detector.deploy.graph import Deployed, ExportPrecision
from detector.deploy.layers import Call, run_watched
from detector.deploy.shapes import best_anchors, signatures
from detector.errors import RunError, SettingError
from detector.images import Size
from detector.inference.export_backend import ExportBackend
from detector.models import DetectionModel
from detector.models.branch import Outputs
from detector.models.grid import split
from detector.standalone import PADDING, Geometry, narrow, postprocess

TOLERANCE = 1e-3
"""The difference allowed, as a share of each column's largest value, or of 1 if that is more."""

_LEAST_AGREEING = 0.95
"""Rounding may tip a detection over a threshold, so a few can be on one side only."""
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 10, 50

_MOST_SCORE_CHANGE = 0.5
"""In fp16 and INT8, the share of their scores by which the best detections may change. Finer losses show in the AP."""
_BEST_DETECTIONS, _CHECKED_IMAGES, _SAME_OBJECT_IOU = 10, 8, 0.3
_LEADING_ANCHORS = 300
"""The best detections are sought among so many. NMS on all anchors would take longer than the rest of an export."""
_MOST_SHAPE_CHANGE = 0.2
"""Likewise, the share of their size by which their shapes may change."""
_CHECKED_SHAPES = 256
"""In fp32, the shapes of so many anchors are compared, from all levels."""


@torch.no_grad()
def verify(
    export: ExportBackend,
    reference: Deployed,
    convert: Callable[[Deployed], ExportBackend],
    precision: ExportPrecision,
    calibration: Tensor | None,
) -> str:
    """Run an export beside `reference`, and say how well they agree. Raises RunError if not well enough.

    The images are noise and a blank, or those of INT8's `calibration`. A dynamic batch is tried at sizes that were not
    traced. A trained model seldom detects anything in noise, so NMS is then checked on a second export with a lower
    threshold, which `convert` makes.
    """
    size, pixels = export.options.size, reference.model.pixels
    if calibration is None:
        images = _noise(export.batch_size or 3, size)
    else:
        images = calibration[: count_at(size, _CHECKED_IMAGES)]
    pairs = [(export, reference)]
    if reference.form == "nms" and not len(reference(pixels.convert(images))):
        lenient = _with_lower_threshold(reference, pixels.convert(images))
        if lenient is not None:
            pairs.append((convert(lenient), lenient))
    if precision != "fp32":
        expected = _decoded_outputs(reference, images)
        change = max(_compare_scores(*pair, images, expected[0]) for pair in pairs)
        changes = f"scores within {change:.1%}"
        if reference.model.branch is not None:
            changes += f" and shapes within {_compare_best_shapes(export, reference, images, expected):.1%}"
        return f"gives PyTorch's best detections with {changes} on average"
    blank = torch.full((export.batch_size or 1, 3, *size), PADDING)
    differences = [_compare(*pair, pixels.convert(images)) for pair in pairs]
    return f"is within {max(_compare(export, reference, pixels.convert(blank)), *differences):.0e} of PyTorch"


@torch.no_grad()
def check_fits_fp16(model: DetectionModel, size: Size) -> None:
    """Refuse a model whose weights or activations overflow fp16. A CPU would hide that, as it computes in fp32."""

    def check(call: Call) -> None:
        largest = max(float(each.abs().max()) for each in (call.input, call.weight, call.output))
        if not largest <= torch.finfo(torch.float16).max:
            raise SettingError(
                f"The model's values reach {largest:,.0f}, which overflows fp16. Export it in fp32."
            )

    run_watched(model, model.pixels.convert(_noise(1, size)), check)


def _noise(count: int, size: Size) -> Tensor:
    coarse = torch.rand(count, 3, size[0] // 8, size[1] // 8, generator=torch.Generator().manual_seed(0))
    return (255 * interpolate(coarse, size, mode="bilinear")).to(torch.uint8)


def _with_lower_threshold(reference: Deployed, pixels: Tensor) -> Deployed | None:
    """Return the same graph with a confidence threshold that a few dozen anchors pass on these pixels."""
    decoded = Deployed(reference.model, "decoded", reference.options).eval()(pixels)
    _, objectness, classes = split(decoded)
    best = (objectness * classes).amax(dim=2).flatten().sort(descending=True).values
    scores = best[_FEWEST_CANDIDATES - 1 : _MOST_CANDIDATES]
    # In the widest gap between two scores, where rounding cannot tip one over it.
    gap, rank = (scores[:-1] / scores[1:]).max(dim=0)
    if not gap > 1 + TOLERANCE:
        logger.warning("The model scores all boxes alike, so NMS was only checked on empty outputs.")
        return None
    confidence = float(scores[rank] + scores[rank + 1]) / 2
    options = replace(reference.options, confidence=confidence, class_confidence=None)
    return Deployed(reference.model, "nms", options).eval()


def _decoded_outputs(reference: Deployed, images: Tensor) -> Outputs:
    """Run the network on one image at a time, which saves memory."""
    model = reference.model
    each = (model.outputs(model(model.pixels.convert(image)), reference.grid) for image in images.split(1))
    return tuple(map(torch.cat, zip(*each, strict=True)))


def _compare_scores(export: ExportBackend, reference: Deployed, images: Tensor, decoded: Tensor) -> float:
    """Return by what share the scores of the best detections change. One that is lost changes by all of its score."""
    options = reference.options
    if reference.form != "nms":
        leading, _ = best_anchors(decoded, _LEADING_ANCHORS)
        least = float(leading.min().nan_to_num()) * (1 - _MOST_SCORE_CHANGE)
        options = replace(
            options, confidence=least, class_confidence=None, multi_label=False, box_voting=False
        )
    change = total = 0.0
    export = copy.copy(export)
    export.geometry = Geometry()  # At so low a threshold, the NMS of shapes would take long.
    originals = (postprocess([each], options, Geometry(), options.size) for each in decoded.numpy())
    for found, original in zip(export.detect(images, options), originals, strict=True):
        if reference.form == "nms":
            original = narrow(original, replace(options, labels=None))
        best = original.select(slice(_BEST_DETECTIONS))
        same = iou(best.boxes[:, None], found.boxes) > _SAME_OBJECT_IOU
        gaps = np.where(same, abs(best.scores[:, None] - found.scores), np.inf).min(axis=1, initial=np.inf)
        change, total = change + np.minimum(gaps, best.scores).sum(), total + best.scores.sum()
    share = float(change / total) if total else 0.0
    if not share <= _MOST_SCORE_CHANGE:
        raise RunError(
            f"The export differs from PyTorch by {share:.0%} of its best scores, so it was not written. "
            "Try a higher precision."
        )
    return share


def _compare_best_shapes(
    export: ExportBackend, reference: Deployed, images: Tensor, expected: Outputs
) -> float:
    """Return by what share of their size the shapes of the best anchors change, weighted by their scores."""
    actual = tuple(torch.from_numpy(np.stack(each)) for each in zip(*export.outputs(images), strict=True))
    scores, anchors = best_anchors(expected[0], _BEST_DETECTIONS)
    changes = _difference_in_shapes(actual, expected, anchors, reference)
    share = float((changes * scores).sum() / scores.sum().clamp(min=1e-30))
    if not share <= _MOST_SHAPE_CHANGE:
        raise RunError(
            f"The export differs from PyTorch by {share:.0%} of its best shapes' size, so it was not written. "
            "Try a higher precision."
        )
    return share


def _compare(export: ExportBackend, reference: Deployed, pixels: Tensor) -> float:
    measure = _difference_in_detections if reference.form == "nms" else _difference
    actual, expected = tuple(map(torch.from_numpy, export.run(pixels.numpy()))), reference.outputs(pixels)
    difference = measure(actual[0], expected[0])
    if reference.model.branch is not None:
        anchors = torch.linspace(0, expected[0].shape[1] - 1, _CHECKED_SHAPES).long().expand(len(pixels), -1)
        difference = float(
            _difference_in_shapes(actual, expected, anchors, reference).max().clamp(min=difference)
        )
    if not difference <= TOLERANCE:  # NaN fails too.
        raise RunError(
            f"The export differs from PyTorch by {difference:.2g}, where {TOLERANCE} is allowed, so it was not "
            "written. Try another format, opset or form."
        )
    return difference


def _difference(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return torch.inf
    return ((actual - expected).abs() / expected.abs().amax(dim=(0, 1)).clamp(min=1)).max().item()


def _difference_in_shapes(actual: Outputs, expected: Outputs, anchors: Tensor, reference: Deployed) -> Tensor:
    """Return how far the shapes at (batch, n) anchors lie apart, in shares of their objects' size."""
    branch = reference.model.branch
    if branch is None or [each.shape for each in actual] != [each.shape for each in expected]:
        return torch.full(anchors.shape, torch.inf)
    one, other = (
        signatures(branch, each, anchors, expected[0], reference.grid) for each in (actual, expected)
    )
    return torch.linalg.vector_norm(one - other, dim=2)


def _difference_in_detections(actual: Tensor, expected: Tensor) -> float:
    """Return how far (n, 7) detections lie from their nearest on the other side, in whatever order they come."""
    if not (len(actual) and len(expected)):
        return 0.0 if actual.shape == expected.shape else torch.inf
    scale = torch.ones(7)
    scale[1:5] = expected[:, 1:5].abs().max()
    gaps = [
        torch.cdist(part / scale, others / scale, p=torch.inf).amin(dim=1)
        for rows, others in ((actual, expected), (expected, actual))
        for part in rows.split(256)
    ]
    return torch.cat(gaps).quantile(_LEAST_AGREEING).item()
