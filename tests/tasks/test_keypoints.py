from dataclasses import replace

import numpy as np
import pytest
from pycocotools.cocoeval import Params

from detector.errors import DataError, SettingError
from detector.objects import Objects
from detector.tasks import Keypoints, Skeleton

PARTS = ["eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]
COCO = ["nose", *(f"{side}_{part}" for part in PARTS for side in ("left", "right"))]
MIRROR = np.array([[-1, 0, 100], [0, 1, 0], [0, 0, 1.0]])


@pytest.mark.parametrize(
    "pair",
    [
        ("left_ear", "right_ear"),
        ("ear-L", "ear-R"),
        ("LeftEar", "RightEar"),
        ("leftear", "rightear"),
        ("LEFT EAR", "RIGHT EAR"),
        ("LEar", "REar"),
        ("l_ear2", "r_ear2"),
        ("left_earbase", "Right_Earbase"),
        ("左耳", "右耳"),
    ],
)
def test_names_say_which_points_trade_places(pair):
    assert Skeleton.of([pair[0], "tail", pair[1], "rear"]).flips == (2, 1, 0, 3)


@pytest.mark.parametrize("names", [3, ["head", "tail"], ["left_ear", "right_ear", "left_paw"], ["p1", "p2"]])
def test_names_that_do_not_say_so_leave_the_flip_unknown(names):
    assert Skeleton.of(names).flips is None


def test_a_files_own_map_wins_over_the_names():
    assert Skeleton.of(["left", "right"], flips=[0, 1]).flips == (0, 1)


@pytest.mark.parametrize("flips", [[0, 1], [1, 2, 0], [0, 0, 2], [1, 2, 3]])
def test_a_map_that_is_no_mirror_is_refused(flips):
    with pytest.raises(DataError, match="flip_idx"):
        Skeleton.of(3, flips=flips)


def test_cocos_points_get_its_sigmas_in_any_order_or_by_their_map_and_others_a_tenth():
    sigmas = Params("keypoints").kpt_oks_sigmas
    assert Skeleton.of(COCO).sigmas == pytest.approx(sigmas)
    assert Skeleton.of(COCO[::-1]).sigmas == pytest.approx(sigmas[::-1])
    assert Skeleton.of(17, flips=Skeleton.of(COCO).flips).sigmas == pytest.approx(sigmas)
    assert Skeleton.of([*COCO[:16], "tail"]).sigmas == (0.1,) * 17


def test_skeletons_are_joined_by_name():
    joined = Skeleton.join([Skeleton.of(["l", "r"], [(0, 1)]), Skeleton.of(["tail", "r", "l"], [(0, 1)])])
    assert joined.names == ("l", "r", "tail")
    assert joined.edges == ((0, 1), (2, 1))
    assert joined.flips == (1, 0, 2)
    with pytest.raises(DataError, match="3 keypoints"):
        Skeleton.join([Skeleton.of(2), Skeleton.of(3)])


def animal(names):
    points = np.array([[(20, 10, 2), (40, 12, 1), (30, 50, 2)]], float)
    return Objects(
        np.array([[10.0, 5, 50, 60]]), np.zeros(1, int), None, points, Keypoints(Skeleton.of(names))
    )


def test_a_mirror_swaps_left_and_right_with_their_visibility_and_a_half_turn_does_not():
    objects = animal(["left_ear", "right_ear", "tail"])
    assert objects.moved(MIRROR).shapes.tolist() == [[[60, 12, 1], [80, 10, 2], [70, 50, 2]]]
    assert objects.moved(np.diag([-1.0, -1, 1])).shapes.tolist() == [
        [[-20, -10, 2], [-40, -12, 1], [-30, -50, 2]]
    ]


def test_points_whose_sides_are_unknown_are_never_mirrored():
    with pytest.raises(SettingError, match="flip_idx"):
        animal(3).moved(MIRROR)


def test_a_point_outside_is_no_longer_labelled():
    assert animal(3).clipped(np.array([25, 0, 100, 40])).shapes[0, :, 2].tolist() == [0, 1, 0]


def test_rounding_does_not_mirror_a_box_that_is_cut_to_nothing():
    sliver = replace(animal(3), boxes=np.array([[np.nextafter(100, 0), 5, 100, 60]]))
    for shear in np.linspace(0.01, 0.04, 100):
        sheared = np.array([[0.9, shear, 200], [shear, 0.9, 0], [0, 0, 1]])
        assert sliver.moved(sheared).shapes[0, :, 2].tolist() == [2, 1, 2]


def test_cocos_flip_idx_gives_the_same_skeleton_as_a_setting_as_in_a_file():
    coco = Skeleton.of(COCO)
    assert Skeleton.of(17).with_settings(coco.flips, ()) == coco
