import weakref
from dataclasses import replace

import pytest

from detector.errors import DataError
from detector.inference import frames
from tests.inference.samples import assert_same, picture, write_picture, write_video


def test_a_folder_streams_its_images_and_videos_in_order(small, tmp_path):
    photos = [write_picture(tmp_path / f"{number}.png", number) for number in (2, 10)]
    clip = write_video(tmp_path / "clip.avi", [picture(seed) for seed in range(5)])
    predictions = list(small.stream(tmp_path, stride=2))
    expected = [(str(photo), None) for photo in photos] + [(str(clip), number) for number in (0, 2, 4)]
    assert [(each.file, each.number) for each in predictions] == expected
    for each in predictions:
        assert_same(each.detections, small(each.image, channels="bgr"))
    for source in (tmp_path / "absent", picture()):
        with pytest.raises(DataError):
            small.stream(source)


def test_a_batch_of_large_photos_is_not_held_at_full_size(small, tmp_path, monkeypatch):
    for number in range(8):
        write_picture(tmp_path / f"{number}.png")
    decoded, alive = [], []

    def read_picture(path, pixel_range, read=frames.read_picture):
        decoded.append(weakref.ref(image := read(path, pixel_range)))
        alive.append(sum(each() is not None for each in decoded))
        return image

    assert frames.MAX_BATCH_BYTES <= 48_000_000 * 3
    monkeypatch.setattr(frames, "MAX_BATCH_BYTES", picture().nbytes)
    monkeypatch.setattr(frames, "read_picture", read_picture)
    assert sum(1 for _ in replace(small, batch_size=8).stream(tmp_path)) == 8
    assert max(alive) <= 2
