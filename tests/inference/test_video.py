from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from detector.errors import DataError
from detector.inference.frames import read_frames
from detector.inference.inputs import find_inputs
from detector.inference.video import VideoWriter
from tests.inference.samples import picture, read_video, write_video
from tests.messages import assert_told


def read(path, stride=1):
    return list(read_frames(find_inputs([str(path)]), stride))


def encode(path, images, options=None, **display):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 25, options)
        stream.height, stream.width = images[0].shape[:2]
        if display:
            stream.set_display_rotation(**display)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("rate", [Fraction("99.873"), Fraction(30000, 1001), Fraction(1, 60), Fraction(2000)])
def test_any_rate_and_size_is_written_as_h264_that_browsers_play(tmp_path, rate):
    path, image = tmp_path / "ü: a.mp4", picture(size=(91, 121))
    with closing(VideoWriter(path, rate, image)) as writer:
        for number in range(5):
            writer.write(image, number)
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert stream.codec_context.name == "h264"
        assert stream.pix_fmt == "yuv420p"
        assert stream.average_rate == rate
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    frames = read(path)
    assert [(frame.number, frame.rate) for frame in frames] == [(number, rate) for number in range(5)]
    assert cv2.absdiff(frames[0].image, cv2.resize(image, (122, 92))).mean() < 6


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_and_mirrored_as_the_metadata_says(tmp_path, turns, hflip):
    [frame] = read(encode(tmp_path / "a.mp4", [picture()], degrees=90 * turns, hflip=hflip))
    expected = np.rot90(picture(), turns)[:, :: -1 if hflip else 1]
    assert cv2.absdiff(frame.image, expected.copy()).mean() < 10
    if not hflip:
        assert cv2.absdiff(frame.image, read_video(tmp_path / "a.mp4")[0][0]).mean() < 5


@pytest.mark.parametrize("b_frames", [0, 2])
def test_bad_frames_are_counted_and_the_rest_keep_their_numbers(tmp_path, logs, b_frames):
    images = [np.roll(picture(), number, axis=1) for number in range(36)]
    options = {"x264-params": f"bframes={b_frames}:b-adapt=0:b-pyramid=none"}
    path = encode(tmp_path / "a.mp4", images, options)
    content, lost = bytearray(path.read_bytes()), set()
    with av.open(str(path)) as container:
        for packet in list(container.demux())[8:10]:
            content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
            lost.add(round(packet.pts * packet.time_base * 25))
    path.write_bytes(content)
    assert [frame.number for frame in read(path)] == sorted(set(range(36)) - lost)
    assert len(logs) == 1
    assert_told(logs, path, "read 34", "36 frames", "skipped 2")
    assert [frame.number for frame in read(path, 4)] == sorted(set(range(0, 36, 4)) - lost)


@pytest.mark.parametrize("share", [0.5, 0.94])
def test_a_cut_off_file_gives_only_whole_frames_and_a_warning(tmp_path, logs, share):
    path = write_video(tmp_path / "a.avi", [picture(seed) for seed in range(40)])
    whole = read(path)
    assert len(whole) == 40
    assert logs == []
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    frames = read(path)
    assert all((frame.image == whole[frame.number].image).all() for frame in frames)
    assert f"read {len(frames)} of its 40 frames" in logs[0]
    assert "cut off" in logs[0]


def test_a_file_of_sound_alone_is_named(tmp_path, logs):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        sound.sample_rate = 8000
        container.mux(stream.encode(sound))
    with pytest.raises(DataError, match="No source"):
        read(Path(path))
    assert "holds no video" in logs[0]
