import cv2
import numpy as np
import pytest
from pycocotools import mask as reference

from detector.polygons import Polygons, trace
from detector.tasks import Mask


def blobs(seed, size=(23, 31)):
    """A mask with several parts, holes, islands in them, and pixels that touch by a corner."""
    noise = np.random.default_rng(seed).random(size).astype(np.float32)
    return cv2.GaussianBlur(noise, (0, 0), 0.3 + seed % 4 / 2) > 0.5


def stars(rng, count, side=40):
    """Objects of no, one or two rings that do not cross themselves."""

    def ring():
        angles = np.linspace(0, 2 * np.pi, rng.integers(3, 12), endpoint=False)[:: rng.choice([1, -1])]
        return (
            rng.uniform(0, side, 2)
            + rng.uniform(3, 15, (len(angles), 1)) * np.c_[np.cos(angles), np.sin(angles)]
        )

    return Polygons.pack([[ring() for _ in range(rng.integers(3))] for _ in range(count)]).clockwise()


@pytest.mark.parametrize("seed", range(12))
def test_a_traced_mask_comes_back_to_the_pixel(seed):
    mask = blobs(seed)
    outline = Polygons.pack([rings := trace(mask)])
    assert np.array_equal(outline.rasterize(*mask.shape)[0], mask)
    assert outline.ring_areas().sum() == mask.sum()
    assert np.array_equal(Mask.from_rings(rings, mask.shape).to_array(), mask)


@pytest.mark.parametrize("seed", range(6))
def test_a_mask_is_coded_as_pycocotools_codes_it_wherever_its_crop_lies(seed):
    crop, (left, top) = blobs(seed) | (seed == 5), np.random.default_rng(seed).integers(-9, 9, 2) * (seed < 4)
    whole = np.zeros((60, 60), np.uint8)
    whole[20 + top : 43 + top, 20 + left : 51 + left] = crop
    whole = np.asfortranarray(whole[20:43, 20:55])
    mask = Mask.from_array(crop, whole.shape, int(left), int(top))
    assert mask.counts == reference.encode(whole)["counts"]
    assert mask.area == whole.sum()
    assert np.array_equal(Polygons.pack([mask.to_polygons()]).rasterize(*whole.shape)[0], whole)


def test_an_empty_mask_has_no_polygons():
    mask = Mask.from_rings([], (5, 7))
    assert mask.area == 0
    assert mask.to_polygons() == []


def test_rasterizing_agrees_with_opencvs_test_of_each_centre():
    outlines = stars(np.random.default_rng(0), 12)
    for i, mask in enumerate(outlines.rasterize(40, 36)):
        rings = [ring.astype(np.float32) for ring in outlines.rings(i)]
        inside = [
            any(cv2.pointPolygonTest(ring, (x + 0.5, y + 0.5), False) > 0 for ring in rings)
            for y, x in np.ndindex(40, 36)
        ]
        assert mask.ravel().tolist() == inside


@pytest.mark.parametrize("seed", range(5))
def test_clipping_keeps_exactly_what_lies_in_each_objects_bounds(seed):
    rng = np.random.default_rng(seed)
    outlines, bounds = (
        stars(rng, 30),
        np.hstack([rng.integers(0, 18, (30, 2)), rng.integers(20, 40, (30, 2))]),
    )
    clipped = outlines.clipped(bounds)
    window = Polygons.of_corners(bounds[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)).rasterize(40, 40)
    assert np.array_equal(clipped.rasterize(40, 40), outlines.rasterize(40, 40) & window)
    left = clipped.counts() > 0
    assert (clipped.bounds()[left, :2] >= bounds[left, :2] - 1e-9).all()
    assert (clipped.bounds()[left, 2:] <= bounds[left, 2:] + 1e-9).all()


def test_selecting_and_joining_keep_each_objects_rings():
    outlines = stars(np.random.default_rng(1), 9)
    joined = Polygons.join([outlines[6:], Polygons.none(1), outlines[np.array([2, 0])], outlines[:0]])
    expected = [*map(outlines.rings, (6, 7, 8)), [], *map(outlines.rings, (2, 0))]
    assert [[ring.tolist() for ring in joined.rings(i)] for i in range(len(joined))] == [
        [ring.tolist() for ring in rings] for rings in expected
    ]
