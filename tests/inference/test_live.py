import signal
import threading
import time
from contextlib import closing

import cv2
import pytest

from detector.errors import DataError
from detector.inference import live
from detector.inference.frames import read_frames
from detector.inference.inputs import find_inputs
from detector.runtime.signals import StopRequests
from tests.inference.samples import picture, write_video
from tests.inference.streams import motion_jpeg, serving
from tests.messages import assert_told


def shows(image, seed):
    return cv2.absdiff(image, picture(seed)).mean() < 8


@pytest.mark.parametrize(("stride", "newest"), [(1, 199), (8, 192)])
def test_a_slow_reader_gets_the_newest_frame(monkeypatch, stride, newest):
    hang_up = threading.Event()
    with serving(monkeypatch, [motion_jpeg(range(201))], hang_up) as address:
        reader = live.LiveReader(find_inputs([f"http://{address}/"])[0])
        wanted = range(0, 200, stride).__contains__
        with closing(reader), closing(reader.read(wanted)) as frames:
            frame, deadline = next(frames), time.monotonic() + 60
            while reader.good < 201 and time.monotonic() < deadline:
                time.sleep(0.01)
            frame = frame if frame.number == newest else next(frames)
            hang_up.set()
    assert frame.number == newest
    assert shows(frame.image, newest)


def test_a_stream_is_reconnected_until_that_fails(monkeypatch, logs):
    monkeypatch.setattr(live, "RECONNECT_SECONDS", 0)
    frames = []
    bodies = [motion_jpeg([1] * 10), motion_jpeg([2] * 10)]
    with serving(monkeypatch, bodies) as address, pytest.raises(live.SourceLost, match=address):
        frames.extend(read_frames(find_inputs([f"http://{address}/"]), 1))
    assert frames[-1].number == 19
    assert shows(frames[-1].image, 2)
    assert frames[-1].time >= 0.5  # The pause before the second connection.
    assert_told(logs, "Reconnecting")


def test_a_signal_ends_the_wait_for_a_lost_stream(monkeypatch):
    with serving(monkeypatch, [motion_jpeg(range(10))]) as address, StopRequests().listening():
        frames = read_frames(find_inputs([f"http://{address}/"]), 1)
        next(frames)
        signal.raise_signal(signal.SIGTERM)
        assert list(frames) == []


def test_a_recording_at_a_url_gives_every_frame_once(monkeypatch, tmp_path, logs):
    clip = write_video(tmp_path / "a.avi", [picture(seed) for seed in range(30)], rate=10)
    with serving(monkeypatch, [clip.read_bytes()]) as address:
        frames = list(read_frames(find_inputs([f"http://{address}/a.avi"]), 1))
    assert [frame.time for frame in frames] == pytest.approx([number / 10 for number in range(30)])
    assert logs == []


def test_ffmpeg_and_opencv_do_not_print_a_url_that_fails(monkeypatch, capfd, logs, tmp_path):
    write_video(tmp_path / "earlier.avi", [picture()])
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts?token=hunter2\n#EXT-X-ENDLIST\n"
    with serving(monkeypatch, [playlist]) as address, pytest.raises(DataError):
        list(read_frames(find_inputs([f"http://{address}/a.m3u8?token=hunter2"]), 1))
    printed = "".join([*logs, *capfd.readouterr()])
    assert "hunter2" not in printed
    assert "VIDEOIO" not in printed


@pytest.mark.parametrize(
    ("url", "title"),
    [
        ("rtsp://admin:hunter2@cam:554/Streaming/Channels/101", "rtsp://cam:554/Streaming/Channels/101"),
        ("rtsp://admin:hunter2@x@[::1]/a", "rtsp://[::1]/a"),
        ("http://cam/video.cgi?user=a&pwd=hunter2", "http://cam/video.cgi"),
        ("srt://cam:9000?passphrase=hunter2", "srt://cam:9000"),
        ("http://cam/a.m3u8#hunter2", "http://cam/a.m3u8"),
        ("http://cam/a?password=x@hunter2", "http://***"),
        ("rtsp://admin:hunter2/#?@cam/a", "rtsp://***"),
        ("rtsp://cam/user=admin_password=hunter2_channel=1.sdp", "rtsp://cam/***"),
        ("rtmp://cam/live/hunter2-abcd-efgh-ijkl", "rtmp://cam/live/***"),
    ],
)
def test_a_urls_secrets_are_never_shown(url, title):
    [source] = find_inputs([url])  # Nothing is opened.
    assert source.title == title
    assert "hunter2" not in repr(source)
