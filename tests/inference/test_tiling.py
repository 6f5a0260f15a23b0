import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import detector
from detector.boxes import area
from detector.exp import Nano
from detector.standalone import Found, merge, windows

WHOLE, LEFT, MIDDLE, RIGHT = SEEN = (0, 0, 260, 100), (0, 0, 100, 100), (80, 0, 180, 100), (160, 0, 260, 100)


def merged(*rows):
    """Rows are a window, a box in the image's pixels, a score and perhaps a label."""
    found = []
    for window in SEEN:
        own = np.array([[*box, score, *label, 0][:6] for at, box, score, *label in rows if at == window])
        own = own.reshape(-1, 6)
        found.append(Found(own[:, :4] - window[:2] * 2, own[:, 4], own[:, 5].astype(int)))
    result = merge(found, SEEN)
    return list(zip(map(tuple, result.boxes.tolist()), result.scores.tolist(), strict=True))


@given(st.integers(1, 700), st.integers(1, 700), st.integers(32, 300), st.floats(0.05, 0.6))
def test_tiles_cover_the_image_and_overlap_as_asked(height, width, tile, overlap):
    whole, *tiles = windows((height, width), tile, overlap)
    assert whole == (0, 0, width, height)
    assert bool(tiles) == (max(height, width) > tile)
    covered = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in tiles or [whole]:
        assert covered[y1:y2, x1:x2].shape == (min(tile, height), min(tile, width))
        covered[y1:y2, x1:x2] = True
    assert covered.all()
    assert (np.diff(sorted({x1 for x1, *_ in tiles})) < tile * (1 - overlap) + 1).all()


def test_an_object_in_the_overlap_counts_once():
    assert merged((LEFT, (84, 10, 96, 30), 0.6), (MIDDLE, (85, 10, 96, 31), 0.7)) == [((85, 10, 96, 31), 0.7)]


def test_a_sliver_gives_way_to_the_whole_object_even_if_it_scores_higher():
    assert merged((LEFT, (92, 10, 100, 50), 0.9), (MIDDLE, (92, 10, 150, 50), 0.5)) == [
        ((92, 10, 150, 50), 0.9)
    ]


def test_pieces_join_across_several_tiles():
    pieces = (
        (LEFT, (40, 20, 100, 60), 0.8),
        (MIDDLE, (80, 21, 180, 61), 0.4),
        (RIGHT, (160, 20, 230, 60), 0.6),
    )
    assert merged(*pieces) == [((40, 20, 230, 61), 0.8)]


def test_the_edge_of_the_image_cuts_nothing():
    assert merged((LEFT, (0, 0, 30, 30), 0.9), (WHOLE, (2, 2, 33, 33), 0.5)) == [((0, 0, 30, 30), 0.9)]


@pytest.mark.parametrize(
    "rows",
    [
        [(WHOLE, (10, 5, 200, 95), 0.9), (LEFT, (30, 30, 45, 45), 0.8)],
        [(LEFT, (84, 10, 96, 30), 0.9, 0), (MIDDLE, (84, 10, 96, 30), 0.8, 1)],
        [(LEFT, (10, 10, 50, 50), 0.9), (LEFT, (20, 10, 60, 50), 0.8)],
        [],
    ],
    ids=["small inside large", "two classes", "neighbours that one window kept", "nothing"],
)
def test_different_objects_stay_apart(rows):
    assert merged(*rows) == [(box, score) for _, box, score, *_ in rows]


@pytest.mark.parametrize("agnostic", [False, True])
def test_thousands_of_objects_in_hundreds_of_tiles_each_count_once(agnostic):
    rng = np.random.default_rng(0)
    corners = 30 * np.indices((50, 50)).reshape(2, -1).T + rng.integers(0, 8, (2500, 2))
    objects = np.hstack([corners, corners + rng.integers(5, 20, (2500, 2))]).astype(np.float32)
    seen, found = windows((1500, 1500), 110, 0.2), []
    for number, window in enumerate(seen):
        pieces = objects.clip(window[:2] * 2, window[2:] * 2) - window[:2] * 2
        pieces = pieces[area(pieces) > 0] if number else pieces[::7]
        found.append(Found(pieces, rng.random(len(pieces)), np.full(len(pieces), number * agnostic)))
    assert sorted(merge(found, seen, agnostic).boxes.tolist()) == sorted(objects.tolist())


def test_tiles_find_in_a_large_image_what_is_too_small_for_the_whole(real_data):
    model = detector.load(real_data / "weights/yolox_nano.pth", Nano(), confidence=0.5, device="cpu")
    photo = cv2.resize(cv2.imread(str(real_data / "coco/val2017/000000000776.jpg")), None, fx=0.3, fy=0.3)
    large = np.full((420, 3000, 3), 114, np.uint8)
    large[100 : 100 + photo.shape[0], 340 : 340 + photo.shape[1]] = photo  # Across the first tile's border.
    bear = model.classes.index("teddy bear")
    assert bear not in model(large, channels="bgr").labels
    found = model(large, channels="bgr", tile=420)
    boxes = found[found.labels == bear].boxes
    assert 0 < len(boxes) <= 3
    assert (boxes >= [330, 90, 330, 90]).all()
    assert (boxes <= [480, 305, 480, 305]).all()
