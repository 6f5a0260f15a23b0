import json
import re
import signal
import sys
import threading
import time
import weakref
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

import detector
from detector.datasets import load_dataset
from detector.datasets.images.decode import read_image
from detector.drawing import draw_labelled
from detector.outputs import recorded
from tests.inference.samples import CLASSES, picture, read_video, write_checkpoint, write_picture, write_video
from tests.inference.streams import motion_jpeg, serving


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model") / "small.pth")


@pytest.fixture
def predict(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: cli("predict", "-c", checkpoint, *words)


def rows_of(path="found.json"):
    return json.loads(Path(path).read_text())


def files_in(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def test_json_text_and_picture_tell_the_same_as_the_api(predict, checkpoint):
    path = write_picture(Path("data/images/a.png"))
    assert (
        predict(path, "--json", "found.json", "--txt", "--output", "data/out", "--conf", 0.3).returncode == 0
    )
    found = detector.load(checkpoint, confidence=0.3)(path)
    assert 0 < len(found) < len(detector.load(checkpoint)(path))
    rows = rows_of()
    assert {tuple(row) for row in rows} == {("file", "bbox", "score", "name")}
    assert [(row["file"], row["name"]) for row in rows] == [(str(path), CLASSES[n]) for n in found.labels]
    assert [row["score"] for row in rows] == pytest.approx(found.scores, abs=1e-5)
    sides = found.boxes[:, 2:] - found.boxes[:, :2]
    np.testing.assert_allclose(
        [row["bbox"] for row in rows], np.hstack([found.boxes[:, :2], sides]), atol=0.02
    )
    assert 0.05 < (read_image(Path("data/out/a.png")) != picture()).any(axis=2).mean() < 1

    assert Path("data/out/labels/classes.txt").read_text("utf-8").splitlines() == list(CLASSES)
    table = np.loadtxt("data/out/labels/a.txt")
    centres = found.boxes[:, :2] + sides / 2
    np.testing.assert_allclose(table[:, 1:] * ([120, 90] * 2), np.hstack([centres, sides]), atol=0.01)
    assert table[:, 0].tolist() == found.labels.tolist()


def test_equal_and_odd_names_each_get_their_own_results(predict):
    names = [
        "x [1]/a.jpg",
        "x [1]/a.png",
        "x [1]/deep/a.jpg",
        "ü 字/a.jpg",
        "ü 字/b.v2.bmp",
        "ü 字/classes.jpg",
    ]
    for seed, name in enumerate([*names, "x [1]/.hidden.jpg"]):
        write_picture(Path(name), seed)
    Path("x [1]/notes.txt").write_text("not a picture")
    result = predict("x [1]", "ü 字/*", "x [1]/*.png", "--output", "out", "--txt", "--json", "found.json")
    assert result.returncode == 0, result.stderr
    assert list(dict.fromkeys(row["file"] for row in rows_of())) == names
    written = ["x [1]/a.jpg", "x [1]/a-2.png", *names[2:4], "ü 字/b.v2.jpg", names[5]]
    texts = [f"labels/{name[:-4]}.txt" for name in written]
    assert files_in("out") == sorted([*written, *texts, "labels/classes.txt"])


def test_by_default_results_go_to_a_new_folder_that_later_searches_leave_out(predict):
    write_picture(Path("a.jpg"))
    assert predict(".").returncode == predict(".").returncode == 0
    assert [files_in(folder) for folder in Path("runs/vis_res").iterdir()] == [["a.jpg"], ["a.jpg"]]


def test_unreadable_files_are_named_and_the_rest_go_on(predict):
    good = write_picture(Path("in/c.jpg"))
    Path("in/a.jpg").write_bytes(good.read_bytes()[:700])
    Path("in/b.mp4").write_bytes(b"no video")
    result = predict("in", "--json", "found.json", "--no-save")
    assert result.returncode == 0
    assert all(text in result.stderr for text in ("a.jpg: ", "b.mp4: ", "2 of 3"))
    assert {row["file"] for row in rows_of()} == {str(good)}
    before = rows_of()
    assert predict("in/a.jpg", "--json", "found.json").returncode == 2
    assert rows_of() == before
    assert not Path("runs").exists()


def test_nothing_found_is_an_empty_list_and_an_empty_label_file(predict):
    predict(
        write_picture(Path("a.jpg")), "--json", "found.json", "--txt", "--output", "out", "test_conf", "1"
    )
    assert rows_of() == []
    assert Path("out/labels/a.txt").read_text() == ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in --output in --overwrite", "is an input"),
        ("in --output link --overwrite", "is an input"),
        ("in --output old", "did not write"),
        ("in --output old --overwrite", "did not write"),
        ("in --json in/a.jpg", "is an input"),
        ("in --json old/a.jpg", "did not write"),
        ("absent.jpg", "no file or folder absent.jpg"),
        ("empty", "no images or videos"),
        ("in --conf 5", "test_conf"),
        ("in tsize=64", "no setting 'tsize'"),
        ("in --overlap 0.3", "--tile"),
        ("in --names a,b", "3 names"),
        ("in --show", "no display"),
        ("in --classes cot", "Did you mean 'cat'"),
        ("in --conf best", "no validated confidence"),
        ("in --stride 0", "at least 1"),
        ("in --stride 2", "all images"),
        ("in --dataset new", "--to"),
        ("in --dataset old --to coco", "not an empty folder"),
        ("in --dataset new --to coco --output new/drawn", "within new"),
        ("in --select 0", "at least 1"),
        ("in --select 1 --track", "Leave one out"),
        ("0 --select 1", "Record the camera"),
        ("test_size=64", "Give a source"),
    ],
)
def test_mistakes_are_explained_and_lose_nothing(predict, monkeypatch, words, message):
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    before = {path: write_picture(path).read_bytes() for path in (Path("in/a.jpg"), Path("old/a.jpg"))}
    Path("link").symlink_to("in")
    Path("empty").mkdir()
    result = predict(*words.split())
    assert result.returncode == 2, result.stderr
    assert message in result.stderr, result.stderr
    assert {path: path.read_bytes() for path in before} == before


def test_names_from_a_file_tiles_and_overwriting(predict, checkpoint):
    Path("names.txt").write_text("one, or so\ntwo\nthree\n\n")
    path = write_picture(Path("a.png"), size=(150, 200))
    with recorded(Path("out/a.png")):
        write_picture(Path("out/a.png"))
    predict(
        path, "--names", "names.txt", "--tile", 96, "--json", "found.json", "--output", "out", "--overwrite"
    )
    model = detector.load(checkpoint)
    assert len(rows_of()) == len(model(path, tile=96)) > len(model(path))
    assert {row["name"] for row in rows_of()} == {"one, or so", "two", "three"}
    assert read_image(Path("out/a.png")).shape == (150, 200, 3)


def test_a_video_goes_in_and_an_annotated_one_comes_out(predict, checkpoint):
    write_video(Path("clip.avi"), [picture(seed) for seed in range(7)])
    frames, _ = read_video("clip.avi")
    Path("clip.avi").rename("ü: [1].avi")
    write_video(Path("next.avi"), [picture(size=(48, 64))] * 2)
    result = predict(
        "ü: [1].avi", "next.avi", "--output", "out", "--json", "found.json", "--txt", "--conf", 0.3
    )
    assert result.returncode == 0, result.stderr
    annotated, rate = read_video(Path("out/ü: [1].mp4").absolute())
    assert len(annotated) == 7
    assert rate == 12
    assert [frame.shape for frame in read_video("out/next.mp4")[0]] == [(48, 64, 3)] * 2
    assert len(files_in("out/labels/ü: [1].frames")) == 7
    for number, found in enumerate(detector.load(checkpoint, confidence=0.3)(frames, channels="bgr")):
        rows = [row for row in rows_of() if (row["file"], row["frame"]) == ("ü: [1].avi", number)]
        assert [row["score"] for row in rows] == pytest.approx(found.scores, abs=1e-4)
        drawn = draw_labelled(frames[number], found.boxes, found.labels, CLASSES, found.scores)
        assert (
            cv2.absdiff(annotated[number], drawn).mean()
            < cv2.absdiff(annotated[number], frames[number]).mean()
        )


def test_a_cut_off_video_is_used_as_far_as_it_goes_and_named(predict):
    path = write_video(Path("clip.avi"), [picture(seed) for seed in range(20)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = predict(path, "--no-save")
    assert result.returncode == 0
    assert "of its 20 frames" in result.stderr


class Camera:
    """Stands in for OpenCV's capture. It never ends, and raises a signal once the JSON holds a few frames."""

    def __init__(self, stop):
        self.stop, self.given, self.most_alive, self.released = stop, [], 0, False

    def read(self):
        time.sleep(0.002)
        self.most_alive = max(self.most_alive, sum(frame() is not None for frame in self.given))
        # Always one picture with detections, since the clock decides which frames are dropped.
        self.given.append(weakref.ref(frame := picture(0, (91, 121))))
        text = Path("found.json").read_text() if Path("found.json").exists() else ""
        if self.stop and len(set(re.findall(r'"frame": \d+,', text))) >= 10:
            signal.raise_signal(self.stop)
            self.stop = None
        return True, frame

    def release(self):
        self.released = True

    isOpened = set = staticmethod(lambda *_: True)
    get = staticmethod(lambda _: -1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_camera_streams_in_constant_memory_and_a_signal_leaves_whole_files(predict, monkeypatch, stop):
    camera = Camera(stop)
    with monkeypatch.context() as patch:
        patch.setattr(cv2, "VideoCapture", {3: camera}.get)
        assert predict(3, "--json", "found.json", "--output", "out").returncode == 128 + stop
    assert camera.released
    assert camera.most_alive <= 5
    assert len(read_video("out/camera3.mp4")[0]) == len({row["frame"] for row in rows_of()}) >= 10


def test_a_lost_stream_is_an_error_that_keeps_the_results_and_the_secrets(predict, monkeypatch):
    monkeypatch.setattr("detector.inference.live.RECONNECT_SECONDS", 0)
    with serving(monkeypatch, [motion_jpeg(range(20))]) as address:
        url = f"http://admin:hunter2@{address}/video?password=hunter2"
        result = predict(url, "--json", "found.json", "--output", "out", "--dataset", "set", "--to", "yolo")
        refused = predict(url, "--no-save")
    assert result.returncode == 1
    assert refused.returncode == 2
    assert {row["file"] for row in rows_of()} == {f"http://{address}/video"}
    assert len(read_video("out/stream.mp4")[0]) == len(list(Path("set").rglob("*.jpg"))) > 0
    assert "hunter2" not in result.stderr + refused.stderr


def test_a_window_shows_frames_until_q(predict, monkeypatch):
    shown, keys = [], iter([-1, -1, ord("q")])
    monkeypatch.setenv("DISPLAY", "stand-in")
    for name in ("namedWindow", "destroyWindow"):
        monkeypatch.setattr(cv2, name, lambda *_: None)
    monkeypatch.setattr(cv2, "imshow", lambda *_: shown.append(threading.current_thread()))
    monkeypatch.setattr(cv2, "waitKey", lambda _: next(keys))
    result = predict(write_video(Path("clip.avi"), [picture()] * 9), "--show", "--output", "out")
    assert result.returncode == 0
    assert shown == [threading.main_thread()] * 3
    assert len(read_video("out/clip.mp4")[0]) == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
def test_a_full_disk_is_told_without_a_traceback(predict):
    result = predict(write_picture(Path("a.jpg")), "--json", "/dev/full", "--no-save")
    assert result.returncode == 1
    assert "is full" in result.stderr
    assert "/dev/full" in result.stderr


@pytest.mark.parametrize("source", ["data/images", "data/images/*.jpg", "data/*/**/*.jpg", "linked"])
def test_sources_are_found_inside_the_output_and_behind_links(predict, source):
    write_picture(Path("data/images/a.jpg"))
    Path("linked").mkdir()
    Path("linked/day 1").symlink_to("../data/images")
    result = predict(source, "--output", "data", "--txt", "--no-save")
    assert result.returncode == 0, result.stderr
    assert Path("data/labels/a.txt").exists(), result.stderr


def test_another_list_of_classes_is_replaced_only_on_request(predict):
    flags = "--output", "data", "--txt", "--no-save"
    predict(write_picture(Path("first.jpg")), *flags, "--names", "x,y,z")
    assert predict(write_picture(Path("a.jpg")), *flags).returncode == 2
    assert Path("data/labels/classes.txt").read_text() == "x\ny\nz\n"
    assert predict("a.jpg", *flags, "--overwrite").returncode == 0
    assert predict(write_picture(Path("b.jpg")), *flags).returncode == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_names_are_read_as_a_data_sets_are(predict, encoding):
    Path("mine, new.txt").write_bytes("süß\r\nb \r\nc".encode(encoding))
    predict(write_picture(Path("a.jpg")), "--names", "mine, new.txt", "--output", "out", "--txt")
    assert Path("out/labels/classes.txt").read_text("utf-8") == "süß\nb\nc\n"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("gap.txt", "blank line"),
        ("data.yaml", "one name on each line"),
        ("absent.txt", "absent.txt"),
        ("a,,b,c", "3 names"),
        ("x" * 300, "3 names"),
    ],
)
def test_doubtful_names_are_refused(predict, names, message):
    Path("gap.txt").write_text("a\nb\n\nc\n")
    Path("data.yaml").write_text("train: a\nval: b\nnames: [a, b, c]\n")
    result = predict(write_picture(Path("a.jpg")), "--names", names)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr, result.stderr


def test_files_that_a_search_skips_are_counted(predict):
    write_picture(Path("in/a.jpg"))
    for name in ("b.heic", "c.HEIC", "notes", ".hidden"):
        Path("in", name).touch()
    for source in ("in", "in/*"):
        stderr = predict(source, "--no-save").stderr
        assert "Skipped 3 of the 4 files" in stderr
        assert "2 .heic" in stderr


def test_the_validated_threshold_a_class_filter_and_agnostic_nms(predict, checkpoint):
    validated = write_checkpoint(Path("best.pth"), confidence=0.28)
    flags = "--conf", "best", "--classes", "traffic light, 0", "--agnostic", "--json", "found.json"
    assert predict(write_picture(Path("a.png")), "-c", validated, *flags).returncode == 0
    found = detector.load(checkpoint, confidence=0.28)("a.png", classes=["cat", 2], agnostic=True)
    assert rows_of() == [{"file": "a.png"} | row for row in found.to_dicts()] != []


def test_a_stride_keeps_frame_numbers_and_duration_and_overwriting_leaves_no_old_labels(predict):
    clip = write_video(Path("clip.avi"), [picture(seed) for seed in range(7)])
    predict(clip, "--output", "out", "--txt")
    predict(clip, "--output", "out", "--txt", "--overwrite", "--stride", 3, "--json", "found.json")
    assert files_in("out/labels/clip.frames") == ["000000.txt", "000003.txt", "000006.txt"]
    assert {row["frame"] for row in rows_of()} == {0, 3, 6}
    frames, rate = read_video("out/clip.mp4")
    assert len(frames) == 3
    assert rate == 4


@pytest.mark.parametrize(("module", "flags"), [("av", ()), ("trackers", ("--track",))])
def test_a_missing_extra_is_named_before_anything_is_written(predict, monkeypatch, module, flags):
    sources = write_picture(Path("a.jpg")), write_video(Path("clip.avi"), [picture()])
    monkeypatch.setitem(sys.modules, module, None)
    result = predict(*sources, *flags)
    assert result.returncode == 2
    assert f"pip install {module}" in result.stderr
    assert not Path("runs").exists()
    assert predict("a.jpg").returncode == 0


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "cvat"])
def test_a_dataset_holds_the_untouched_photos_and_their_detections(predict, checkpoint, to):
    photos = [write_picture(Path("in/a.png")), write_picture(Path("in/day 2/a.jpg"), 1)]
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(picture(2)).save(photos[1], exif=exif)
    result = predict("in", "--dataset", "out", "--to", to, "--conf", 0.3)
    assert result.returncode == 0, result.stderr
    index = load_dataset(Path("out"), splits=["all"]).splits["all"]
    written = {index.path(i).read_bytes(): index.targets(i) for i in range(len(index))}
    assert len(written) == 2
    assert index.classes == CLASSES
    for photo, found in zip(photos, detector.load(checkpoint, confidence=0.3)(photos), strict=True):
        boxes, labels = written[photo.read_bytes()]
        assert labels.tolist() == found.labels.tolist() != []
        np.testing.assert_allclose(boxes, found.boxes, atol=0.02)


def test_a_labelme_file_lies_beside_its_photo_with_the_detections(predict):
    photo = write_picture(Path("a.png"))
    predict(photo, "--dataset", "out", "--to", "labelme", "--json", "found.json")
    assert Path("out/images/a.png").read_bytes() == photo.read_bytes()
    shapes, rows = rows_of("out/images/a.json")["shapes"], rows_of()
    assert [shape["label"] for shape in shapes] == [row["name"] for row in rows] != []
    assert [shape["points"][0] for shape in shapes] == [row["bbox"][:2] for row in rows]


def test_a_dataset_of_a_video_has_its_frames_by_number_and_keeps_the_scores(predict):
    frames, _ = read_video(write_video(Path("clip.avi"), [picture(seed) for seed in range(5)]))
    predict("clip.avi", "--dataset", "out", "--to", "labelstudio", "--stride", 2, "--json", "found.json")
    assert files_in("out/images") == [f"clip_00000{number}.jpg" for number in (0, 2, 4)]
    assert cv2.absdiff(read_image(Path("out/images/clip_000004.jpg")), frames[4]).mean() < 4
    boxes = [box for task in rows_of("out/tasks.json") for box in task["predictions"][0]["result"]]
    assert [box["score"] for box in boxes] == [row["score"] for row in rows_of()] != []


def test_annotated_copies_never_become_a_dataset(predict, cli):
    write_picture(Path("in/a.jpg"))
    predict("in", write_video(Path("in/clip.avi"), [picture()]), "--txt", "--output", "drawn")
    for result in (
        cli("convert", "drawn", "out", "--to", "coco"),
        predict("drawn/a.jpg", "--dataset", "out", "--to", "coco"),
        predict("drawn/clip.mp4", "--dataset", "out", "--to", "coco"),
    ):
        assert result.returncode == 2, result.stderr
        assert "detections drawn on it" in result.stderr, result.stderr


def test_selection_keeps_distinct_photos_and_frames_with_their_usual_labels(predict):
    for name, seed in {"a": 0, "a copy": 0, "b": 1}.items():
        write_picture(Path(f"in/{name}.png"), seed)
    write_video(Path("in/clip.avi"), [picture(seed) for seed in (2, 2, 2, 3, 3)])
    predict("in", "--dataset", "all", "--to", "yolo", "--no-save")
    predict("in", "--dataset", "two", "--to", "yolo", "--select", 2, "--output", "drawn")
    assert len(files_in("two/images")) == 2
    result = predict("in", "--dataset", "out", "--to", "yolo", "--select", 6, "--no-save")
    assert "only 4 of 8" in result.stderr
    assert [name[0] for name in files_in("out/images")] == list("abcc")
    for name in files_in("out/labels"):
        np.testing.assert_allclose(
            np.loadtxt(f"out/labels/{name}"), np.loadtxt(f"all/labels/{name}"), atol=1e-3
        )


def test_tracks_of_a_video_and_of_a_folder_of_frames(predict):
    write_video(Path("clip.avi"), [picture()] * 3)
    for number in (10, 9, 8):
        write_picture(Path(f"img1/{number}.png"))
    result = predict("clip.avi", "img1", "--track", "--output", "out", "--json", "found.json", "--conf", 0.3)
    assert result.returncode == 0, result.stderr
    for sequence, last in {"clip": ("clip.avi", 2), "img1": (str(Path("img1/10.png")), None)}.items():
        rows = [row for row in rows_of() if (row["file"], row.get("frame")) == last]
        assert sorted(row["track_id"] for row in rows) == list(range(1, len(rows) + 1)) != []
        text = np.loadtxt(f"out/tracks/{sequence}.txt", delimiter=",")
        from_1 = [np.add(row["bbox"], (1, 1, 0, 0)) for row in rows]
        expected = [
            [3, row["track_id"], *box, row["score"], -1, -1, -1]
            for row, box in zip(rows, from_1, strict=True)
        ]
        np.testing.assert_allclose(text[text[:, 0] == 3], expected)
        line = result.stderr.partition(f"Distinct objects in {sequence}: ")[2].splitlines()[0]
        assert sum(int(part.split()[0]) for part in line.split(", ")) == len(rows)


def test_a_signal_ends_a_video_early_with_the_same_frames_in_every_file(predict, monkeypatch):
    def describe(found, to_dicts=detector.Detections.to_dicts, calls=count()):  # noqa: B008
        if next(calls) == 5:
            signal.raise_signal(signal.SIGTERM)
        return to_dicts(found)

    monkeypatch.setattr(detector.Detections, "to_dicts", describe)
    write_video(Path("clip.avi"), [picture()] * 40)
    result = predict("clip.avi", "-b", 4, "--json", "found.json", "--output", "out")
    assert result.returncode == 128 + signal.SIGTERM
    written = len(read_video("out/clip.mp4")[0])
    assert 8 <= written <= 16
    assert list(dict.fromkeys(row["frame"] for row in rows_of())) == list(range(written))
