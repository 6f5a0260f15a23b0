import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.datasets.index import Index, Record
from detector.errors import DataError
from detector.evaluation import read_results, score, write_results
from detector.evaluation.results import scorable
from detector.structures import Detections
from tests.evaluation.scenes import random_scene

NOTHING = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int))
GOOD = {"image_id": 42, "category_id": 7, "bbox": [10, 20, 30, 40], "score": 0.5}


def index_of(*image_ids, category_ids=(0, 7)):
    records = [Record("a.jpg", (100, 100), image_id=image_id) for image_id in image_ids]
    return Index.from_records(["cat", "dog"], records, category_ids)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("results") / "résultats.json"


def test_results_carry_the_original_ids_and_come_back_unchanged(path):
    index = index_of("straße", 0, 2**70, category_ids=("c", 90))
    found = Detections(np.float32([[1.1, 2, 4, 8], [5, 5, 4, 5]]), np.float32([0.3, 0.7]), np.array([1, 0]))
    write_results(path, index, [found, NOTHING, found])
    records = json.loads(path.read_text())
    assert [(each["image_id"], each["category_id"]) for each in records] == [
        *[("straße", 90), ("straße", "c")],
        *[(2**70, 90), (2**70, "c")],
    ]
    assert records[0]["bbox"] == pytest.approx([1.1, 2, 2.9, 6])
    for read, written in zip(read_results(path, index), [found, NOTHING, found], strict=True):
        for field in ("boxes", "scores", "labels"):
            np.testing.assert_array_equal(getattr(read, field), getattr(written, field))


def test_no_detections_make_an_empty_list(path):
    write_results(path, index_of(1, 2), [NOTHING, NOTHING])
    assert json.loads(path.read_text()) == []
    assert [len(each) for each in read_results(path, index_of(1, 2))] == [0, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "document",
    [
        [GOOD | {"note": "é", "area": float("nan")}],
        {"annotations": [GOOD]},
        [GOOD | {"image_id": "000042", "category_id": 7.0}],
        [GOOD | {"bbox": ["10", "20", "30.0", "4e1"], "score": "0.5"}],
    ],
)
def test_other_spellings_give_the_same_detection(path, document, encoding):
    path.write_text(json.dumps(document, ensure_ascii=False), encoding)
    other, found = read_results(path, index_of(1, 42))
    assert len(other) == 0
    assert found.boxes.tolist() == [[10, 20, 40, 60]]
    assert found.scores == 0.5
    assert found.labels == 1


def test_a_number_finds_a_padded_name_unless_two_fit(path):
    path.write_text(json.dumps([GOOD]))
    assert [len(each) for each in read_results(path, index_of("000001", "000042"))] == [0, 1]
    assert [len(each) for each in read_results(path, index_of("042", 42))] == [0, 1]
    with pytest.raises(DataError, match="2 entries of the dataset share"):
        read_results(path, index_of("042", "0042"))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (GOOD | {"image_id": 5}, "image_id 5, but this split has 42"),
        (GOOD | {"category_id": 1}, "category_id 1, but this split has 0, 7"),
        (GOOD | {"category_id": False}, "got `bool`.*category_id"),
        (GOOD | {"image_id": [42]}, "got `array`.*image_id"),
        (GOOD | {"bbox": [1, 2, 3]}, "length 4.*bbox"),
        (GOOD | {"bbox": "1234"}, "got `str`.*bbox"),
        (GOOD | {"bbox": [1, 2, 3, 10**400]}, "bbox"),
        (GOOD | {"score": float("nan")}, "score nan"),
        (GOOD | {"score": "0,5"}, "got `str`.*score"),
        ({key: GOOD[key] for key in list(GOOD)[:3]}, "missing required field `score`"),
        ([42, 7], "Expected `object`"),
    ],
)
def test_a_bad_detection_is_named(path, record, cause):
    path.write_text(json.dumps([GOOD, record]))
    with pytest.raises(DataError, match=f"résultats.json: detection 2 of 2: .*{cause}"):
        read_results(path, index_of(42))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not valid JSON"), ("[{", "line 1 column 3"), ("[" * 10**6, "recursion"), ("{}", "not a COCO")],
    ids=["empty", "cut off", "deep", "object"],
)
def test_a_bad_file_is_named(path, text, cause):
    path.write_text(text)
    with pytest.raises(DataError, match=f"résultats.json: .*{cause}"):
        read_results(path, index_of(42))


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=6
)


@given(st.binary() | st.dictionaries(st.sampled_from(list(GOOD)), anything, max_size=2))
def test_any_file_gives_detections_or_our_own_error(path, change):
    path.write_bytes(change if isinstance(change, bytes) else json.dumps([GOOD | change]).encode())
    try:
        (found,) = read_results(path, index_of(42))
    except DataError as error:
        outcome_is_sound = path.name in str(error)
    else:
        outcome_is_sound = np.isfinite(found.boxes).all()
    assert outcome_is_sound


numbers = st.floats(-1e6, 1e6) | st.integers(-(10**6), 10**6)


@given(
    st.lists(numbers, min_size=4, max_size=4),
    numbers,
    st.dictionaries(st.text(max_size=3), anything, max_size=2),
)
def test_any_sound_detection_is_read_whatever_else_it_holds(path, box, confidence, extra):
    path.write_text(json.dumps([GOOD | extra | {"bbox": box, "score": confidence}]))
    (found,) = read_results(path, index_of(42))
    x, y, width, height = box
    assert found.boxes.tolist() == [[x, y, x + width, y + height]]
    assert found.scores.tolist() == [confidence]


def test_a_file_for_a_server_keeps_each_images_best_detections_rounded(tmp_path):
    path = tmp_path / "results.json"
    scores = np.random.default_rng(0).permutation(150) / 151
    many = Detections(np.tile([1 / 3, 2, 10, 20], (150, 1)), scores, np.arange(150) % 2)
    write_results(path, index_of(1, 2, 3), [many, NOTHING, many[:7]], max_per_image=100)
    first, second, third = read_results(path, index_of(1, 2, 3))
    assert sorted((151 * first.scores).round()) == list(range(50, 150))
    assert len(second) == 0
    assert len(third) == 7
    record = json.loads(path.read_text())[0]
    assert record["bbox"] == [0.3333, 2, 9.6667, 18]
    assert record["score"] == 0.986755
    with pytest.raises(ValueError, match="max_per_image must be at least 1"):
        write_results(path, index_of(1), [many], max_per_image=0)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_for_a_server_leaves_the_metrics_alone(tmp_path, seed):
    path = tmp_path / "results.json"
    index, detections = random_scene(seed, images=500, tied=False)
    random = np.random.default_rng(seed)
    for each in detections:  # The scene's sides are whole numbers, and 32 × 32 lies right on a limit of area.
        each.boxes[:] += random.normal(0, 0.5, each.boxes.shape)
    write_results(path, index, detections)
    whole = path.stat().st_size
    write_results(path, index, detections, max_per_image=100)
    assert path.stat().st_size < 0.8 * whole
    assert score(index, read_results(path, index)).stats == pytest.approx(
        score(index, detections).stats, abs=1e-4
    )


@pytest.mark.parametrize("cap", [1, 2, 100])
@pytest.mark.parametrize("seed", range(3))
def test_dropping_what_scoring_cannot_use_changes_no_score(seed, cap):
    index, detections = random_scene(seed)
    kept = [scorable(found, cap) for found in detections]
    assert (sum(map(len, kept)) < sum(map(len, detections))) == (cap < 100)
    assert (
        score(index, kept, max_detections=cap).stats[:6]
        == score(index, detections, max_detections=cap).stats[:6]
    )
    assert [len(scorable(found, cap, per_class=False)) for found in detections] == [*map(len, detections)]


def test_an_unsure_model_with_many_classes_keeps_its_best_two_thousand():
    random = np.random.default_rng(0)
    found = Detections(np.zeros((60_000, 4)), random.random(60_000), random.integers(1_200, size=60_000))
    assert sorted(scorable(found, 100).scores) == sorted(found.scores)[-2_000:]
