"""SimOTA, which decides the anchors that learn each box.

A box can only take the 3×3 anchors around its centre on each level, so costs are (batch, boxes, 27) rather
than (batch, boxes, anchors, classes). Every shape follows from the inputs' shapes, never from their values.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from detector.boxes import iou, to_corners
from detector.models.branch import Overlap
from detector.models.grid import Grid, decode, split, take
from detector.objects import split_targets

CENTRE_RADIUS = 1.5
MOST_ANCHORS_PER_BOX = 10
IOU_COST_WEIGHT = 3.0

# The one table that grows with boxes × anchors is built in pieces of about this many pairs: small enough
# for a CPU's cache, and large enough to keep a GPU busy.
_PAIRS_AT_ONCE_ON_CPU, _PAIRS_AT_ONCE = 1 << 19, 1 << 25


@torch.no_grad()
def simota(raw: Tensor, targets: Tensor, counts: Tensor, grid: Grid, by: Overlap | None = None) -> Tensor:
    """Assign ground truth to anchors. Returns (batch, anchors): each one's row of `targets`, or -1 for background.

    `raw` is the head's output, (batch, anchors, 5 + classes). `targets` is (batch, boxes, 5), with at least one
    row of class, centre x, centre y, width and height. `counts` is (batch,): how many of the rows are real.
    `by` is a task's own overlap.
    """
    classes, centred = split_targets(targets)
    labels = classes.long()
    candidates, eligible = _anchors_around(centred[..., :2], grid)
    eligible &= (torch.arange(targets.shape[1], device=raw.device) < counts[:, None])[..., None]

    pool, in_pool, slots = _pool(candidates, eligible, raw.shape[1])
    pooled = take(raw, pool).float()
    if by is None:
        by = Overlap(to_corners(decode(pooled, grid.anchors[pool])), to_corners(centred), iou)
    else:
        by = by._replace(predicted=take(by.predicted, pool))
    boxes, predicted = by.true, by.predicted.where(in_pool[..., None], 0)

    overlap = by.of(boxes[:, :, None], take(predicted, slots))
    cost = _class_cost(pooled, slots, labels) - IOU_COST_WEIGHT * (overlap + 1e-8).log()
    cost = cost.masked_fill(~eligible, torch.inf)

    cheapest = cost.topk(min(MOST_ANCHORS_PER_BOX, cost.shape[2]), largest=False).indices
    within_k = (
        torch.arange(cheapest.shape[2], device=raw.device) < _dynamic_k(boxes, predicted, by.of)[..., None]
    )
    taken = torch.zeros_like(eligible).scatter(2, cheapest, within_k) & eligible
    return _settle_claims(candidates, cost, taken, raw.shape[1])


def _anchors_around(centres: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the 3×3 anchors of each level around each centre, and whether each exists and is near enough."""
    steps = torch.arange(-1, 2, device=centres.device)
    anchors, near, first = [], [], 0
    for stride, rows, columns in grid.levels:
        centre = centres[..., None] / stride
        cells = centre.floor().long() + steps
        close = ((cells + 0.5 - centre).abs() < CENTRE_RADIUS) & (cells >= 0)
        (x, y), (close_x, close_y) = cells.unbind(2), close.unbind(2)
        anchors.append((first + y * columns)[..., None] + x[..., None, :])
        near.append((close_y & (y < rows))[..., None] & (close_x & (x < columns))[..., None, :])
        first += rows * columns
    eligible = torch.cat(near, dim=2).flatten(2)
    return torch.cat(anchors, dim=2).flatten(2) * eligible, eligible


def _pool(candidates: Tensor, eligible: Tensor, anchors: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the anchors eligible for any box (padded), which are real, and each candidate's place among them."""
    flat = candidates.flatten(1)
    votes = flat.new_zeros(len(flat), anchors).scatter_add_(1, flat, eligible.flatten(1).long())
    pool, in_pool, places = compact(votes > 0, flat.shape[1])
    return pool, in_pool, take(places, candidates) * eligible


def compact(mask: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find the true columns of `mask`, (batch, n), like `nonzero` but without waiting for the device.

    No row may have over `most`. Returns the columns, padded to (batch, min(n, most)); which of them are real;
    and each column's place among them, (batch, n).
    """
    size = min(mask.shape[1], most)
    places = (mask.long().cumsum(1) - 1).masked_fill(~mask, size)
    columns = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    found = places.new_full((len(mask), size + 1), -1).scatter_(1, places, columns)[:, :size]
    return found.clamp(min=0), found >= 0, places


def _class_cost(pooled: Tensor, slots: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy against a one-hot label: that of all zeros, corrected for the true class."""
    _, objectness, classes = split(pooled)
    scores = (classes.sigmoid() * objectness.sigmoid()).sqrt_()
    if_absent = (1 - scores).log_().clamp_(min=-100)
    own = slots * scores.shape[2] + labels[..., None]
    if_present = take(scores.flatten(1), own).log().clamp(min=-100)
    return take(if_absent.flatten(1), own) - if_present - take(if_absent.sum(2), slots)


def _dynamic_k(boxes: Tensor, predicted: Tensor, overlap: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return how many anchors each box takes: the sum of its best overlaps with the whole pool."""
    pairs = _PAIRS_AT_ONCE_ON_CPU if boxes.is_cpu else _PAIRS_AT_ONCE
    at_once = max(1, pairs // (predicted.shape[0] * predicted.shape[1]))
    pieces = boxes.split(at_once, dim=1)
    best = min(MOST_ANCHORS_PER_BOX, predicted.shape[1])
    sums = [overlap(piece[:, :, None], predicted[:, None]).topk(best).values.sum(2) for piece in pieces]
    return torch.cat(sums, dim=1).floor().clamp(min=1)


def _settle_claims(candidates: Tensor, cost: Tensor, taken: Tensor, anchors: int) -> Tensor:
    """Give an anchor that was taken once to its taker, and one taken more often to the cheapest of all boxes."""
    nobody = candidates.shape[1]
    # MPS cannot reduce int64 by amin or amax. fp32 holds the boxes' numbers exactly.
    box = torch.arange(nobody, device=cost.device).float()[:, None].expand_as(candidates).flatten(1)
    candidates, cost, taken = candidates.flatten(1), cost.flatten(1), taken.flatten(1)

    def per_anchor(values: Tensor, reduction: str, start: float) -> Tensor:
        return values.new_full((len(values), anchors), start).scatter_reduce_(
            1, candidates, values, reduction
        )

    is_cheapest = cost == per_anchor(cost, "amin", torch.inf).gather(1, candidates)
    cheapest = per_anchor(box.where(is_cheapest, nobody - 1), "amin", nobody - 1)
    taker = per_anchor(box.where(taken, -1), "amax", -1)
    return cheapest.where(per_anchor(taken.float(), "sum", 0) > 1, taker).long()
