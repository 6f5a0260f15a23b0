"""Running an exported file beside PyTorch."""

from collections.abc import Callable

import torch
from loguru import logger
from torch import Tensor
from torch.nn.functional import interpolate

from detector.data.render import PADDING
from detector.deploy.graph import Deployed
from detector.errors import RunError
from detector.structures import Size

TOLERANCE = 1e-3
"""Of each column's largest value, or of 1 if that is more."""

_LEAST_AGREEING = 0.95
"""Rounding may tip a detection over a threshold, so a few can be on one side only."""
_CANDIDATES_WANTED, _MOST_STEPS, _STEP = 10, 20, 4.0


def verify(run: Callable[[Tensor], Tensor], reference: Deployed, size: Size, batch_size: int | None) -> float:
    """The largest difference from `reference`, or an error. A dynamic batch is tried at sizes not traced."""
    picture, blank = _test_picture(reference, size), torch.full((3, *size), float(PADDING))
    variants = torch.stack([picture, blank, picture.roll(32, dims=2)])
    busy = variants[torch.arange(batch_size or 3) % 3]
    worst, rows = 0.0, 0
    for images in (busy, blank.repeat(batch_size or 1, 1, 1, 1)):
        pixels = reference.model.pixels.convert(images)
        with torch.no_grad():
            found, expected = run(pixels), reference(pixels)
        compare = _difference_in_rows if reference.form == "nms" else _difference
        if not (difference := compare(found, expected)) <= TOLERANCE:
            raise RunError(
                f"The export differs from PyTorch by {difference:.2g}, where {TOLERANCE} is allowed, so it was not "
                "written. Try another opset or form."
            )
        worst, rows = max(worst, difference), rows + len(expected)
    if not rows:
        logger.warning("The model detects nothing in the test picture, so only empty outputs were compared.")
    return worst


@torch.enable_grad()
def _test_picture(reference: Deployed, size: Size) -> Tensor:
    """Smooth noise. For NMS to have work to do, it climbs the gradient until the model sees things in it."""
    noise = torch.rand(1, 3, size[0] // 8, size[1] // 8, generator=torch.Generator().manual_seed(0))
    picture, model = 255 * interpolate(noise, size, mode="bilinear"), reference.model
    for _ in range(_MOST_STEPS if reference.form == "nms" else 0):
        logits = model(model.pixels.convert(picture.requires_grad_()))[0]
        scores = (
            (logits[:, 4].sigmoid() * logits[:, 5:].amax(dim=1).sigmoid()).topk(_CANDIDATES_WANTED).values
        )
        if scores.min() > reference.thresholds.confidence:
            break
        [slope] = torch.autograd.grad(scores.log().sum(), picture)
        picture = (picture.detach() + _STEP * slope.sign()).clamp(0, 255)
    return picture.detach()[0]


def _difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return torch.inf
    return ((found - expected).abs() / expected.abs().amax(dim=(0, 1)).clamp(min=1)).max().item()


def _difference_in_rows(found: Tensor, expected: Tensor) -> float:
    """How far detections lie from their twins on the other side, in whatever order they come."""
    if not (len(found) and len(expected)):
        return 0.0 if found.shape == expected.shape else torch.inf
    scale = torch.ones(7)
    scale[1:5] = expected[:, 1:5].abs().max()
    gaps = [
        torch.cdist(part / scale, others / scale, p=torch.inf).amin(dim=1)
        for rows, others in ((found, expected), (expected, found))
        for part in rows.split(256)
    ]
    return torch.cat(gaps).quantile(_LEAST_AGREEING).item()
