import numpy as np

from detector.data.repeats import repeat_rare
from detector.datasets import Index, Record


def test_images_of_a_rare_class_are_repeated_by_the_square_root_rule():
    labels = [[0]] * 95 + [[0, 1]] * 4 + [[]]
    records = [Record(f"{i}.jpg", (9, 9), [(0, 0, 5, 5)] * len(each), each) for i, each in enumerate(labels)]
    repeated = repeat_rare(Index.from_records(["common", "rare"], records), threshold=0.36, seed=0)
    assert np.bincount([repeated.image_id(i) for i in range(len(repeated))]).tolist() == [1] * 95 + [
        3
    ] * 4 + [1]
