"""Downloads, from a server on loopback that stands in for every publisher."""

import hashlib
import json
import shutil
import socket
import stat
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from random import Random

import pytest

from detector import progress
from detector.datasets import load_dataset
from detector.errors import DataError, RunError, SettingError
from detector.hub import DATASETS, WEIGHTS, fetch_dataset, fetch_weights
from tests.datasets import samples

NANO, BCCD = "yolox_nano.pth", "BCCD_Dataset-master.zip"
PAYLOAD = Random(0).randbytes(10_000)
CELLS = {"Annotations/a.xml": b"<a/>", "ImageSets/Main/train.txt": b"a", "JPEGImages/a.jpg": PAYLOAD}


class Publisher(BaseHTTPRequestHandler):
    """Serves `files`. Each of `cuts` in turn ends a response after that many bytes."""

    def do_GET(self):
        server = self.server
        server.ranges.append(self.headers["Range"])
        if (data := server.files.get(self.path.lstrip("/"))) is None:
            self.send_error(404)
            return
        etag = f'"{md5(data)}"'
        resumed = server.resumes and self.headers["Range"] and self.headers.get("If-Range", etag) == etag
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if resumed else 0
        body = data[start:]
        self.send_response(200 if not resumed else 206 if body else 416)
        if resumed:
            self.send_header(
                "Content-Range", f"bytes {f'{start}-{len(data) - 1}' if body else '*'}/{len(data)}"
            )
        self.send_header("ETag", etag)
        self.send_header("Content-Type", server.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Used by every test, so that none can reach a real publisher."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files, server.cuts, server.ranges = {NANO: PAYLOAD}, [], []
        server.resumes, server.content_type = True, "application/octet-stream"
        monkeypatch.setenv("DETECTOR_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def offline(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("DETECTOR_MIRROR", f"http://127.0.0.1:{listener.getsockname()[1]}")


@pytest.fixture
def nano(tmp_path):
    return tmp_path / "cache" / "weights" / NANO


def md5(data):
    return hashlib.md5(data).hexdigest()


def zipped(files):
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, kind=tarfile.REGTYPE):
    with tarfile.open(fileobj=(buffer := BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type, member.linkname = len(data), kind, "../" * 9
            archive.addfile(member, BytesIO(data))
    return buffer.getvalue()


def bccd(extra=()):
    return zipped({f"BCCD_Dataset-master/BCCD/{name}": data for name, data in CELLS.items()} | dict(extra))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def publish(server, monkeypatch, name, archives):
    """Serve small stand-ins for a dataset's archives, with their checksums."""
    pairs = list(zip(DATASETS[name].archives, archives, strict=True))
    server.files |= {remote.name: data for remote, data in pairs}
    remotes = tuple(remote._replace(md5=md5(data)) for remote, data in pairs)
    monkeypatch.setitem(DATASETS, name, DATASETS[name]._replace(archives=remotes))


def test_ranks_download_weights_once(server, nano):
    with ThreadPoolExecutor(4) as ranks:
        results = list(ranks.map(lambda model: fetch_weights(model).read_bytes(), ["nano"] * 4))
    assert results == [PAYLOAD] * 4
    assert fetch_weights("nano") == nano
    assert server.ranges == [None]


def test_a_dropped_connection_is_resumed_and_progress_is_logged(server, logs, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    server.cuts = [3000, 4000]
    assert fetch_weights("nano").read_bytes() == PAYLOAD
    assert server.ranges == [None, "bytes=3000-", "bytes=7000-"]
    assert {f"{NANO}: 30%", f"{NANO}: 70%", f"{NANO}: 100%"} <= set(logs)


@pytest.mark.parametrize("meanwhile", ["nothing", "file replaced", "no resuming", "all arrived", "too much"])
def test_a_later_run_completes_an_interrupted_download(server, nano, meanwhile):
    server.cuts = [3000, 0]
    with pytest.raises(RunError, match="ended after 3,000 of 10,000 bytes"):
        fetch_weights("nano")
    assert not nano.exists()
    partial = nano.with_name(f"{NANO}.partial")
    match meanwhile:
        case "file replaced":
            server.files[NANO] = PAYLOAD[::-1]
        case "no resuming":
            server.resumes = False
        case "all arrived":
            partial.write_bytes(PAYLOAD)
        case "too much":
            partial.write_bytes(PAYLOAD * 2)
    assert fetch_weights("nano").read_bytes() == server.files[NANO]
    assert server.ranges[2] is not None
    assert not partial.exists()


def test_what_is_not_the_file_never_takes_its_name(server, nano, monkeypatch):
    with pytest.raises(RunError, match=r"yolox_darknet\.pth: HTTP Error 404"):
        fetch_weights("darknet53")
    monkeypatch.setitem(WEIGHTS, "nano", WEIGHTS["nano"]._replace(md5=md5(b"other")))
    with pytest.raises(RunError, match="MD5"):
        fetch_weights("nano")
    server.content_type = "text/html"
    with pytest.raises(RunError, match="a web page came instead"):
        fetch_weights("nano")
    assert list(nano.parent.glob("yolox*")) == []


@pytest.mark.usefixtures("offline")
def test_offline_it_says_where_to_put_the_weights_and_then_uses_them(cli, nano):
    refused = cli("download", "yolox-nano")
    assert refused.returncode == 1
    assert f"put it at {nano}" in refused.stderr
    nano.write_bytes(PAYLOAD)
    assert cli("download", "yolox_nano").stdout == f"{nano}\n"


@pytest.mark.usefixtures("offline")
def test_offline_it_lists_every_archive_and_checks_those_put_there(tmp_path):
    with pytest.raises(RunError) as refusal:
        fetch_dataset("voc", tmp_path)
    paths = [tmp_path / "downloads" / remote.name for remote in DATASETS["voc"].archives]
    assert all(str(path) in str(refusal.value) for path in paths)
    paths[0].write_bytes(b"something else")
    with pytest.raises(DataError, match="MD5"):
        fetch_dataset("voc", tmp_path)
    assert paths[0].exists()

    (tmp_path / "downloads" / BCCD).write_bytes(bccd())
    assert contents(fetch_dataset("bccd", tmp_path)) == CELLS


def test_the_command_unpacks_a_dataset_once(cli, server, tmp_path):
    server.files[BCCD] = bccd({"BCCD_Dataset-master/plot.py": b""})
    for _ in range(2):
        assert cli("download", "bccd", "--dir", tmp_path).stdout == f"{tmp_path / 'BCCD'}\n"
        (tmp_path / "downloads" / BCCD).unlink(missing_ok=True)
    assert contents(tmp_path / "BCCD") == CELLS
    assert len(server.ranges) == 1


def test_archives_merge_into_one_folder(server, monkeypatch, tmp_path):
    parts = [
        {f"VOC{year}/{name}.{n}": data for name, data in CELLS.items()}
        for n, year in enumerate((2007, 2007, 2012))
    ]
    tars = [tarred({f"VOCdevkit/{name}": data for name, data in part.items()}) for part in parts]
    publish(server, monkeypatch, "voc", tars)
    assert contents(fetch_dataset("voc", tmp_path)) == parts[0] | parts[1] | parts[2]

    labels = {f"annotations/instances_{split}2017.json": b"{}" for split in ("train", "val")}
    parts = [labels, {"val2017/1.jpg": b"1"}, {"train2017/2.jpg": b"2"}]
    publish(server, monkeypatch, "coco", map(zipped, parts))
    assert contents(fetch_dataset("coco", tmp_path)) == parts[0] | parts[1] | parts[2]


def zip_link():
    link = zipfile.ZipInfo("BCCD_Dataset-master/BCCD/Annotations/link")
    link.external_attr = stat.S_IFLNK << 16
    return link


BAD_ARCHIVES = {
    "cut off": (bccd()[:5000], "damaged"),
    "corrupt": (bccd().replace(PAYLOAD[:50], bytes(50)), "damaged"),
    "other layout": (zipped(CELLS), "no Annotations, ImageSets, JPEGImages inside"),
}


@pytest.mark.parametrize(("archive", "cause"), BAD_ARCHIVES.values(), ids=BAD_ARCHIVES)
def test_a_bad_archive_leaves_nothing_behind(server, tmp_path, archive, cause):
    server.files[BCCD] = archive
    with pytest.raises(DataError, match=f"{BCCD}.*{cause}"):
        fetch_dataset("bccd", tmp_path / "sets")
    assert [path.name for path in (*tmp_path.iterdir(), *(tmp_path / "sets").iterdir())] == [
        "sets",
        "downloads",
    ]


@pytest.mark.parametrize(
    "member",
    [
        "BCCD_Dataset-master/BCCD/Annotations/../../../../../escaped",
        "BCCD_Dataset-master/BCCD/Annotations/..\\..\\escaped",
        "BCCD_Dataset-master/escaped",
        zip_link(),
    ],
)
def test_a_zip_gives_only_plain_files_inside_the_dataset(server, tmp_path, member):
    server.files[BCCD] = bccd({member: b"../elsewhere"})
    folder = fetch_dataset("bccd", tmp_path / "sets")
    assert contents(folder).items() >= CELLS.items()
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert all(name.startswith(("sets/BCCD/", "sets/downloads/")) for name in contents(tmp_path))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("", tarfile.SYMTYPE),
        ("", tarfile.LNKTYPE),
        ("", tarfile.FIFOTYPE),
        ("/../../../../x", tarfile.REGTYPE),
    ],
)
def test_a_tar_with_a_device_or_a_way_out_of_the_folder_is_refused(server, monkeypatch, tmp_path, name, kind):
    publish(server, monkeypatch, "voc", [tarred({f"VOCdevkit/VOC2007/Annotations{name}": b""}, kind)] * 3)
    with pytest.raises(DataError, match=r"unsafe.*(outside the destination|special file)"):
        fetch_dataset("voc", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["downloads"]


def test_an_archive_too_large_for_the_disk_is_not_unpacked(server, monkeypatch, tmp_path):
    server.files[BCCD] = bccd()
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(RunError, match="unpacking needs"):
        fetch_dataset("bccd", tmp_path)


def test_mistakes_are_refused_before_any_download(cli, server, tmp_path, monkeypatch):
    (tmp_path / "BCCD").mkdir()
    (tmp_path / "BCCD" / "notes.txt").write_text("mine")
    for name, cause in [("cocco", "Did you mean 'coco'?"), ("bccd", "holds other files")]:
        refused = cli("download", name, "yolox-nano", "--dir", tmp_path)
        assert refused.returncode == 2
        assert cause in refused.stderr
    monkeypatch.setenv("DETECTOR_MIRROR", "127.0.0.1")
    with pytest.raises(SettingError, match="must start with http"):
        fetch_weights("nano")
    assert server.ranges == []
    assert contents(tmp_path) == {"BCCD/notes.txt": b"mine"}


def as_published(files):
    return {
        name: data
        if isinstance(data, bytes)
        else (data if isinstance(data, str) else json.dumps(data)).encode()
        for name, data in files.items()
    }


def voc_archive(folder, stems, **lists):
    files = samples.vocs(f"{folder}/Annotations", stems) | samples.pictures(f"{folder}/JPEGImages", stems)
    files |= {f"{folder}/ImageSets/Main/{name}.txt": "\n".join(names) for name, names in lists.items()}
    return as_published(files | {f"{folder}/ImageSets/Layout/train.txt": "x 1"})


def look_alikes(name):
    """Each archive as its publisher arranges it."""
    if name == "bccd":
        return [
            zipped(
                voc_archive("BCCD_Dataset-master/BCCD", "abc", train="a", val="b", trainval="ab", test="c")
            )
        ]
    if name == "voc":
        return [
            tarred(voc_archive("VOCdevkit/VOC2007", "a", train="", val="a", trainval="a", cat_val=["a  1"])),
            tarred(voc_archive("VOCdevkit/VOC2007", "c", test="c")),
            tarred(voc_archive("VOCdevkit/VOC2012", "b", train="b", val="", trainval="b")),
        ]
    labels = {
        f"annotations/{task}_{split}2017.json": samples.coco(stems)
        for task in ("instances", "captions", "person_keypoints")
        for split, stems in (("train", "ab"), ("val", "c"))
    }
    archives = [as_published(labels), samples.pictures("val2017", "c"), samples.pictures("train2017", "ab")]
    return [zipped(files) for files in archives[: len(DATASETS[name].archives)]]


@pytest.mark.parametrize(
    ("name", "stems"),
    [
        ("coco", {"train": "ab", "val": "c"}),
        ("coco-val", {"val": "c"}),
        ("voc", {"train": "ab", "val": "c"}),
        ("bccd", {"train": "a", "val": "b", "test": "c"}),
    ],
)
def test_what_is_downloaded_loads_as_it_is(server, monkeypatch, tmp_path, name, stems):
    publish(server, monkeypatch, name, look_alikes(name))
    dataset = load_dataset(fetch_dataset(name, tmp_path / "datasets"))
    found = {split: samples.contents(index) for split, index in dataset.splits.items()}
    assert found == {split: samples.expected(some) for split, some in stems.items()}
    assert not dataset.problems
