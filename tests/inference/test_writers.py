import json
from contextlib import closing, contextmanager
from fractions import Fraction

import numpy as np
import pytest

from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.writers import JsonWriter, PictureWriter
from detector.structures import Detections
from tests.inference.samples import CLASSES, picture

resource = pytest.importorskip("resource")

FOUND = Detections(np.array([[1.0, 2, 30, 40]] * 3), np.full(3, 0.5), np.arange(3), CLASSES)


@contextmanager
def room_for(size):
    """Files stop growing at `size` bytes, in the middle of a write, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fill(writer, room, kind="video", frames=90):
    source = Input(kind, "a", "a", "a")

    def write():
        with room_for(room), closing(writer):
            for number in range(frames) if kind == "video" else [None]:
                time = None if number is None else number / 25
                writer.write(
                    Prediction(
                        source, picture(number or 0), number, Fraction(25), time=time, detections=FOUND
                    )
                )

    with pytest.raises(OSError, match="too large") as caught:
        write()
    return caught.value


def test_json_is_valid_or_absent_wherever_the_disk_fills_up(tmp_path):
    path, lengths = tmp_path / "found.json", set()
    for room in range(0, 900, 7):
        assert fill(JsonWriter(path), room).filename == str(path)
        lengths.add(len(json.loads(path.read_text())) if path.exists() else None)
    assert lengths == {None, 3, 6, 9}


@pytest.mark.parametrize(
    ("kind", "frames", "room"),
    [("image", 1, 500), ("video", 2, 500), ("video", 90, 20), ("video", 300, 9000)],
)
def test_a_picture_or_video_that_does_not_fit_is_an_error_and_is_not_left_broken(
    tmp_path, kind, frames, room
):
    error = fill(PictureWriter(tmp_path), room, kind, frames)
    assert error.filename.startswith(str(tmp_path / "a."))
    assert not list(tmp_path.glob("a.*"))
