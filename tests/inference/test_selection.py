import cv2
import numpy as np

from detector.datasets.analysis.near_duplicates import signature
from detector.inference.selection import select
from detector.structures import Detections
from tests.inference.samples import picture


def found(*scores, label=0):
    return Detections(np.zeros((len(scores), 4)), np.array(scores), np.full(len(scores), label))


def distinct(count):
    return [signature(picture(seed)) for seed in range(count)]


def test_many_doubtful_boxes_come_before_one_and_sure_or_empty_images_last():
    detections = [found(), found(0.99, 1.0), found(0.5), found(0.3, 0.4, 0.7, 0.6), found(*[0.01] * 99)]
    assert select(detections, distinct(5), 3) == [3, 2, 1]


def test_a_rare_class_is_chosen_before_more_of_a_common_one():
    detections = [found(*[0.5] * 4)] * 5 + [found(0.5, label=7)]
    assert 5 in select(detections, distinct(6), 2)


def test_copies_are_left_out_even_if_that_gives_fewer():
    images = [picture(0), cv2.resize(picture(0), (60, 45)), picture(0) // 2, picture(1)]
    detections = [found(0.8), found(0.5, 0.5), found(0.5), found()]
    assert select(detections, [signature(image) for image in images], 3) == [1, 3]


def test_without_detections_or_structure_each_image_is_still_chosen_once():
    blank = signature(np.zeros((8, 8, 3), np.uint8))
    assert sorted(select([found()] * 4, [*distinct(2), blank, blank], 9)) == [0, 1, 2, 3]
    assert select([], [], 3) == []
