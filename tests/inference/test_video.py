from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import PIL.Image
import pytest

from detector.errors import DataError
from detector.inference import video
from detector.inference.frames import Prediction, read_frames
from detector.inference.inputs import find_inputs
from detector.inference.video import Clock, VideoWriter
from detector.inference.writers import PictureWriter
from detector.structures import Detections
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


def record(path, milliseconds, codec="h264", form=None, rate=30, aspect=None, sound=0, **options):
    """Write a frame at each of these times, and so many seconds of sound."""
    with av.open(str(path), "w", form) as container:
        stream = container.add_stream(codec, rate, options)
        stream.height, stream.width = 64, 96
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if not codec.startswith("mpeg"):
            stream.codec_context.time_base = Fraction(1, 1000)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if sound:
            audio = container.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence))
        for number, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.roll(picture(0, (64, 96)), number, axis=1), format="bgr24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def copy_of(path, stride=1):
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    with closing(PictureWriter(path.parent / "out")) as writer:
        for frame in read(path, stride):
            writer.write(Prediction(**vars(frame), detections=nothing))
    return path.parent / "out" / f"{path.stem}.mp4"


UNEVEN = [*range(0, 660, 33), *range(660, 5200, 500)]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("name", "how"),
    [("a.mkv", {}), ("a.mp4", {}), ("a.mkv", {"sound": 9}), ("a.webm", {"codec": "libvpx", "rate": 1000})],
)
def test_the_copy_shows_each_frame_at_its_own_time(tmp_path, logs, name, how, stride):
    copy = copy_of(record(tmp_path / name, UNEVEN, **how), stride)
    assert logs == []
    expected = np.array(UNEVEN[::stride]) / 1000
    with av.open(str(copy)) as container:
        assert container.duration / av.time_base == pytest.approx(expected[-1], abs=1.01)
        assert container.duration / av.time_base > expected[-1]
        np.testing.assert_allclose([frame.time for frame in container.decode()], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([7, 7.5, 9], [0, 0.5, 2]),
        ([None] * 3, [0, 0.1, 0.2]),
        ([0, 0.1, 0, 0.1], [0, 0.1, 0.2, 0.3]),
        ([0, 0, 0.01, 0.02, 0.5], [0, 0.1, 0.11, 0.12, 0.5]),
    ],
)
def test_times_rise_from_0_whatever_the_timestamps(stamps, times):
    assert list(map(Clock(Fraction(10)).place, stamps)) == pytest.approx(times)


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(2), 192), (Fraction(3, 4), 72)])
def test_pixels_are_made_square(tmp_path, aspect, width):
    path = record(tmp_path / "a.mp4", [0, 33], aspect=aspect)
    assert read(path)[0].image.shape == (64, width, 3)
    assert read_video(copy_of(path))[0][0].shape == (64, width, 3)


def test_bt709_has_its_own_colours(tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("h264", 25, {"colorspace": "bt709"}, width=64, height=64)
        green = np.repeat(np.uint8([173, 42, 26]), [4096, 1024, 1024]).reshape(96, 64)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(green, format="yuv420p")) + stream.encode())
    np.testing.assert_allclose(read(path)[0].image[32, 32], (0, 255, 0), atol=6)
    np.testing.assert_allclose(read(copy_of(path))[0].image[32, 32], (0, 255, 0), atol=10)


@pytest.mark.parametrize("name", ["cam.dat", "cam", "cam.jpg"])
@pytest.mark.parametrize(
    ("form", "codec"),
    [
        *((form, "h264") for form in ("mp4", "matroska", "flv", "mpegts", "h264")),
        *(("asf", "wmv2"), ("avi", "mjpeg"), ("mpeg", "mpeg2video"), ("mpjpeg", "mjpeg"), ("mjpeg", "mjpeg")),
    ],
)
def test_the_content_decides_what_is_a_video(tmp_path, form, codec, name):
    name = name.replace(".jpg", ".mjpg") if form == "mjpeg" else name  # That would be taken for a photo.
    record(tmp_path / name, range(0, 240, 40), codec, form, rate=25)
    (tmp_path / "notes.txt").write_text("Good light today. " * 99)
    for source in (tmp_path, tmp_path / name):
        assert [frame.number for frame in read(source)] == list(range(6))


@pytest.mark.parametrize("suffix", [".gif", ".png"])
def test_an_animation_is_a_video_and_a_still_is_an_image_under_any_name(tmp_path, suffix):
    first, *later = (PIL.Image.fromarray(picture(seed)) for seed in range(3))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=later, duration=100)
    first.save(tmp_path / f"b{suffix}")
    first.save(tmp_path / "c.mp4", "JPEG")
    first.save(tmp_path / "d.jpg", "MPO", save_all=True, append_images=later)
    first.save(tmp_path / "e.avif")
    assert [frame.number for frame in read(tmp_path)] == [0, 1, 2, None, None, None, None]


@pytest.mark.parametrize("aspect", [None, Fraction(4)])
def test_frames_past_the_limit_are_refused(tmp_path, logs, monkeypatch, aspect):
    monkeypatch.setattr(video, "MAX_FRAME_PIXELS", limit := 10_000 if aspect else 5_000)
    with pytest.raises(DataError):
        read(record(tmp_path / "a.mp4", [0], aspect=aspect))
    assert_told(logs, f"{limit:,} pixels")


def test_frames_that_the_decoder_patches_up_are_counted_as_bad(tmp_path, logs):
    path = record(tmp_path / "a.mkv", UNEVEN, g="1")
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        damaged = bytes(list(container.demux())[24])
    end = content.index(damaged) + len(damaged)
    content[end - len(damaged) // 2 : end] = bytes(len(damaged) // 2)
    path.write_bytes(content)
    assert [frame.number for frame in read(path)] == [number for number in range(30) if number != 24]
    assert_told(logs, "read 29", "30 frames", "skipped 1")
    assert "cut off" not in logs[0]


def test_a_file_that_states_only_its_duration_is_seen_to_be_cut_off(tmp_path, logs):
    path = record(tmp_path / "a.mkv", UNEVEN, g="1")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    read(path)
    assert_told(logs, "cut off")


@pytest.mark.parametrize("rate", [Fraction("99.873"), Fraction(30000, 1001), Fraction(1, 60), Fraction(2000)])
def test_any_rate_and_size_is_written_as_h264_that_browsers_play(tmp_path, rate):
    path, image = tmp_path / "ü: a.mp4", picture(size=(91, 121))
    with closing(VideoWriter(path, rate, image)) as writer:
        for number in range(5):
            writer.write(image, float(number / rate), float(1 / rate))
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
