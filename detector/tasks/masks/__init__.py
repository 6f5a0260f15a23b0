"""Instance masks: `Polygons` in the labels and through augmentation, and a `Mask` each in predictions."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from hotcoco.primitives import mask_iou
from numpy.typing import NDArray

from detector.boxes import clip
from detector.drawing import Colour, draw_boxes, draw_masks
from detector.images import Image, Size
from detector.polygons import Points, Polygons, trace
from detector.standalone import Found
from detector.tasks.base import Boxes, Labels, Task, Truth, numbers
from detector.tasks.masks.mask import Mask
from detector.tasks.rotated import are_rectangles

if TYPE_CHECKING:
    from detector.models import YOLOXHead
    from detector.models.branch import Branch

TARGET_SIDE = 32
"""The loss looks at so many points a side of each object, whatever its size."""
TARGET_SPAN = 1.2
"""They span so many times its box, since a predicted box may be larger, and the mask is cut to that."""
_ON_BOX = 0.5
"""From this IoU of their boxes, a detection is on an object that has no mask."""


@dataclass(frozen=True)
class Masks(Task):
    """An object with a mask has that mask's box. One without keeps its own, and teaches only that."""

    name = "masks"
    needs = "polygons or masks"
    ap_name = "mask AP"
    result_key = "segmentation"
    result_form = '{"size": [height, width] of the image, "counts": run lengths}'
    outputs = (
        (
            "shapes",
            "(batch, anchors, prototypes): a mask is where the prototypes' sum with these weights is above 0",
        ),
        (
            "prototypes",
            "(batch, prototypes, rows, columns): they span the input; resize bilinearly, and cut to the box",
        ),
    )

    def labelled(self, labels: Labels) -> NDArray[np.bool_]:
        if (outlines := labels.outlines) is None:
            return np.zeros(len(labels.boxes), np.bool_)
        return (outlines.counts() > 0) & ~are_rectangles(outlines)

    def survive_rotation(self, labels: Labels) -> NDArray[np.bool_]:
        return self.scored(labels)

    def columns(self, labels: Labels) -> dict[str, Any]:
        return super().columns(labels) | {"outlines": labels.outlines or Polygons.none(len(labels.boxes))}

    def shapes(self, labels: Labels, rows: slice) -> Polygons:
        assert labels.outlines is not None
        return labels.outlines[rows]

    def points(self, shapes: Polygons) -> tuple[Points, NDArray[np.int64]]:
        return shapes.points, shapes.owners()

    def with_points(
        self, corners: NDArray[np.floating], shapes: Polygons, points: Points
    ) -> tuple[Boxes, Polygons]:
        boxes, moved = super().with_points(corners, replace(shapes, points=points), points)
        return np.where(shapes.counts()[:, None] > 0, moved.bounds(), boxes), moved

    def clipped(self, boxes: Boxes, shapes: Polygons, bounds: NDArray[Any]) -> tuple[Boxes, Polygons]:
        left = shapes.clipped(bounds)
        around = left.bounds() if left is shapes else left.bounds_within(bounds)
        return np.where(shapes.counts()[:, None] > 0, around, clip(boxes, bounds)), left

    def targets(self, boxes: Boxes, shapes: Polygons) -> NDArray[np.float32]:
        """Return (n, side, side): 1 at the points in the mask, -1 at the others, and 0 for an object without one."""
        centres, spans = (
            (boxes[:, :2] + boxes[:, 2:]) / 2,
            TARGET_SPAN * (boxes[:, 2:] - boxes[:, :2]).clip(1e-6),
        )
        owners = shapes.owners()
        on_grid = replace(
            shapes, points=TARGET_SIDE * ((shapes.points - centres[owners]) / spans[owners] + 0.5)
        )
        signs = 2 * on_grid.rasterize(TARGET_SIDE, TARGET_SIDE).astype(np.float32) - 1
        return signs * (shapes.counts() > 0)[:, None, None]

    def from_targets(self, boxes: Boxes, targets: NDArray[np.float32]) -> Polygons:
        on_grid = Polygons.pack(trace(signs > 0) for signs in targets)
        first, last = np.hsplit(boxes[on_grid.owners()], 2)
        shares = TARGET_SPAN * (on_grid.points / TARGET_SIDE - 0.5)
        return replace(on_grid, points=(first + last) / 2 + shares * (last - first))

    def scored(self, labels: Labels) -> NDArray[np.bool_]:
        assert labels.outlines is not None
        return labels.outlines.counts() > 0

    def truth(self, labels: Labels, rows: slice, image_size: Size) -> list[Mask | None]:
        outlines = self.shapes(labels, rows)
        each = map(outlines.rings, range(len(outlines)))
        return [Mask.from_rings(rings, image_size) if rings else None for rings in each]

    def overlaps(self, boxes: Boxes, shapes: NDArray[np.object_], truth: Truth) -> NDArray[np.float64]:
        """Nothing says how good a mask is on an object that has only a box, so it passes every threshold there."""
        table = super().overlaps(boxes, shapes, truth)
        table[table >= _ON_BOX] = 1
        if drawn := [i for i, mask in enumerate(truth.shapes) if mask]:
            found, true = shapes.tolist(), [truth.shapes[i] for i in drawn]
            if wrong := {mask.size for mask in found} - {true[0].size}:
                raise ValueError(
                    f"Expected masks of their image's size, {true[0].size}, found {wrong.pop()}."
                )
            table[:, drawn] = mask_iou(
                [*map(Mask.to_rle, found)], [*map(Mask.to_rle, true)], truth.crowd[drawn]
            )
        return table

    def areas(self, boxes: Boxes, shapes: NDArray[np.object_]) -> NDArray[np.floating]:
        return np.array([mask.area for mask in shapes], np.float64)

    def branch(self, head: YOLOXHead) -> Branch:
        from detector.tasks.masks.branch import MaskBranch  # noqa: PLC0415

        return MaskBranch(head)

    def predicted(self, found: Found, image_size: Size) -> NDArray[np.object_]:
        """One mask at a time is at the image's resolution, and only within its box."""
        inside = found.boxes.clip(0, [*image_size[::-1]] * 2)
        crops = (patch.pixels(box) for patch, box in zip(found.shapes, inside, strict=True))
        return np.fromiter(
            (Mask.from_array(pixels, image_size, left, top) for left, top, pixels in crops), object
        )

    def as_labels(self, shapes: NDArray[np.object_]) -> dict[str, Any]:
        return {"outlines": Polygons.pack(mask.to_polygons() for mask in shapes)}

    def describe(self, shape: Mask) -> dict[str, Any]:
        return {"segmentation": shape.to_rle()}

    def to_result(self, shape: Mask) -> dict[str, Any]:
        return shape.to_rle()

    def from_result(self, value: Any, image_size: Size) -> tuple[Boxes, Mask]:
        """It may be polygons too, as in COCO's labels."""
        if isinstance(value, dict):
            if value.get("size") != [*image_size] or not isinstance(value.get("counts"), str | list):
                raise ValueError(f"Expected counts and the size {[*image_size]}, got {reprlib.repr(value)}")
            mask = Mask.from_rle(value)
        else:
            outline = Polygons.pack([[numbers(ring, max(len(ring), 6)) for ring in value]])
            mask = Mask.from_rings(outline.clockwise().rings(0), image_size)
        return mask.to_box(), mask

    def for_supervision(self, shapes: NDArray[np.object_]) -> tuple[Any, dict[str, Any]]:
        """Its older versions have no way but an array of all the pixels."""
        import supervision  # noqa: PLC0415

        if not len(shapes):
            return None, {}
        if not (compact := getattr(getattr(supervision, "CompactMask", None), "from_coco_rle", None)):
            return np.stack([mask.to_array() for mask in shapes]), {}
        bounds = np.array([mask.to_box() for mask in shapes])
        return compact([mask.to_rle() for mask in shapes], bounds, shapes[0].size), {}

    def scaled(self, shapes: NDArray[np.object_], scale: NDArray[np.floating]) -> Polygons:
        outlines = Polygons.pack(mask.to_polygons() for mask in shapes)
        return replace(outlines, points=outlines.points * scale)

    def draw(
        self, image: Image, boxes: Boxes, shapes: Any, colours: Sequence[Colour], captions: Sequence[str] = ()
    ) -> Image:
        if isinstance(shapes, Polygons):
            shapes = [Mask.from_rings(shapes.rings(i), image.shape[:2]) for i in range(len(shapes))]
        crops = (mask.to_crop() for mask in shapes[::-1])
        return draw_boxes(draw_masks(image, crops, colours[::-1]), boxes, colours, captions)
