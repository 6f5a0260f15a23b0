"""Checking an export by running it beside PyTorch."""

import torch
from loguru import logger
from torch import Tensor
from torch.nn.functional import interpolate

from detector.data.render import PADDING
from detector.deploy.graph import Deployed
from detector.deploy.onnx import Runner
from detector.errors import RunError
from detector.models.grid import split
from detector.structures import Size

TOLERANCE = 1e-3
"""The difference allowed, as a share of each column's largest value, or of 1 if that is more."""

_LEAST_AGREEING = 0.95
"""Rounding may tip a detection over a threshold, so a few can be on one side only."""
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 10, 50


def verify(run: Runner, reference: Deployed, size: Size, batch_size: int | None) -> float:
    """Run an export on noise and on blank images, and return its largest difference from `reference`.

    Raises RunError if that is over `TOLERANCE`. A dynamic batch is tried at sizes that were not traced. A trained
    model seldom detects anything in noise, so NMS is then checked on a second export with a lower threshold.
    """
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(batch_size or 3, 3, size[0] // 8, size[1] // 8, generator=generator)
    noise = reference.model.pixels.convert(255 * interpolate(coarse, size, mode="bilinear"))
    blank = reference.model.pixels.convert(torch.full((batch_size or 1, 3, *size), float(PADDING)))
    differences = [_compare(run, reference, noise), _compare(run, reference, blank)]
    with torch.no_grad():
        lenient = None if len(reference(noise)) else _with_lower_threshold(reference, size, noise)
    if lenient is not None:
        differences.append(_compare(run.export_another(lenient)[1], lenient, noise))
    return max(differences)


def _with_lower_threshold(reference: Deployed, size: Size, pixels: Tensor) -> Deployed | None:
    """Return the same graph with a confidence threshold that a few dozen anchors pass on these pixels."""
    decoded = Deployed(reference.model, "decoded", size, reference.thresholds).eval()(pixels)
    _, objectness, classes = split(decoded)
    best = (objectness * classes).amax(dim=2).flatten().sort(descending=True).values
    scores = best[_FEWEST_CANDIDATES - 1 : _MOST_CANDIDATES]
    # In the widest gap between two scores, where rounding cannot tip one over it.
    gap, rank = (scores[:-1] / scores[1:]).max(dim=0)
    if not gap > 1 + TOLERANCE:
        logger.warning("The model scores all boxes alike, so NMS was only checked on empty outputs.")
        return None
    thresholds = reference.thresholds._replace(confidence=float(scores[rank] + scores[rank + 1]) / 2)
    return Deployed(reference.model, "nms", size, thresholds).eval()


@torch.no_grad()
def _compare(run: Runner, reference: Deployed, pixels: Tensor) -> float:
    measure = _difference_in_detections if reference.form == "nms" else _difference
    difference = measure(run(pixels), reference(pixels))
    if not difference <= TOLERANCE:  # NaN fails too.
        raise RunError(
            f"The export differs from PyTorch by {difference:.2g}, where {TOLERANCE} is allowed, so it was not "
            "written. Try another opset or form."
        )
    return difference


def _difference(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return torch.inf
    return ((actual - expected).abs() / expected.abs().amax(dim=(0, 1)).clamp(min=1)).max().item()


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
