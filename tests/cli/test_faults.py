"""Faults of the machine outside training, met by real processes."""

import json
import os
import pwd
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from loguru import logger

from detector.cli import check
from detector.datasets import load_dataset
from detector.errors import DataError, some_of
from detector.outputs import recorded
from detector.standalone import RUNTIMES
from tests.datasets.samples import pictures, splitless, vocs, write
from tests.messages import assert_told
from tests.processes import Command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Linux's limits")

TINY = "depth=0.33 width=0.125 input_size=64,64 test_size=64,64 data_num_workers=0 max_epoch=1 batch_size=2"
WRITERS = {
    "check": "check {data} --json {out}/old.json",
    "sheets": "check {data} --output {out}",
    "convert": "convert {data} {out}/new --to voc",
    "score": "score {data} {results} --json {out}/old.json",
    "eval": "eval -c {ckpt} data_dir={data} data_num_workers=0 --json {out}/old.json",
    "compare": "compare {ckpt} {ckpt} data_num_workers=0 --json {out}/old.json",
    "predict": "predict -c {ckpt} {data}/val --conf 0 --output {out}/new",
    "export": "export -c {ckpt} --output {out}/old.pt2",
    "openvino": "export -c {ckpt} --output {out}/old_openvino",
    "ncnn": "export -c {ckpt} --output {out}/old_ncnn",
    "preview": "preview -n yolox-nano data_dir={data} input_size=64,64 data_num_workers=0 -b 2 --output {out}",
}
OLD_EXPORTS = [f"old_{format}/{name}" for format in ("openvino", "ncnn") for name in RUNTIMES[format].folder]
OLD_FILES = dict.fromkeys(["old.pt2", "labels.jpg", *OLD_EXPORTS], "detector_version") | {
    "old.json": "[\n]\n"
}
EVIL = "cat\x1b[2J\x07\r\x9b\u202e\nerror: forged"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = write(
        folder / "set",
        vocs("train", "ab") | pictures("train", "ab") | vocs("val", "c") | pictures("val", "c"),
    )
    words = f"train -n yolox-s data_dir={data} output_dir={folder} exp_name=run {TINY}"
    command = Command(words.split(), folder / "log")
    assert command.wait() == 0, command.output
    val = load_dataset(data).splits["val"]
    found = {
        "image_id": val.image_id(0),
        "category_id": val.category_ids[0],
        "bbox": [1, 1, 9, 9],
        "score": 0.5,
    }
    write(folder, {"results.json": [found]})
    return {"data": data, "ckpt": folder / "run/latest_ckpt.pth", "results": folder / "results.json"}


def fill_the_disk(room, log):
    """No file may grow past `room`. The log goes to a pipe, which the limit leaves alone."""
    pipe = os.open(log, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(pipe, descriptor)
    sys.stdout = sys.stderr = os.fdopen(pipe, "w", buffering=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


@pytest.mark.parametrize(
    ("writer", "room"), [*((writer, 200) for writer in WRITERS), ("check", 0), ("convert", 0), ("export", 0)]
)
def test_a_full_disk_is_named_and_older_files_stay_whole(inputs, tmp_path, writer, room):
    with recorded(tmp_path / "out/labels.jpg"):
        out = write(tmp_path / "out", OLD_FILES)
    os.mkfifo(pipe := tmp_path / "pipe")
    words = WRITERS[writer].format(out=out, **inputs).split()
    command = Command(words, tmp_path / "log", prepare=partial(fill_the_disk, room, pipe))
    output = pipe.read_text()
    assert command.wait() == 1, output
    assert "Traceback" not in output, output
    assert "error: The disk is full" in output
    assert ".partial" not in output
    assert {name: (out / name).read_text() for name in OLD_FILES} == OLD_FILES
    assert not list(out.rglob("*.partial"))


def run(*words, shell="", before="", **options):
    """Run the command in a new interpreter, with a shell's redirections."""
    program = [sys.executable, "-c", f"{before}\nfrom detector.cli import main; main()", *map(str, words)]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "cwd": Path(__file__).parents[2],
    } | options
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {shell}', "sh", *program], text=True, timeout=120, **options
    )


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "set", splitless("voc"))


@pytest.mark.parametrize("shell", [">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_the_work_is_done_without_a_stream(data, tmp_path, shell):
    result = run("check", data, "--json", tmp_path / "report.json", shell=shell)
    assert result.returncode == 0
    assert result.stderr == ""
    assert json.loads((tmp_path / "report.json").read_text())["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("shell", ["2>&-", "2>/dev/full"])
def test_a_mistake_keeps_its_status_when_it_cannot_be_told(tmp_path, shell):
    result = run("check", tmp_path / "nothing", shell=shell)
    assert result.returncode == 2
    assert result.stdout == ""


def test_results_that_cannot_be_printed_are_a_failure(data):
    result = run("check", data, shell=">/dev/full")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert_told(result.stderr, "disk is full", "No space left", "standard output")


@pytest.mark.parametrize(("stream", "folder", "status"), [("stdout", ".", 141), ("stderr", "nothing", 2)])
def test_a_reader_that_has_left_is_no_fault(data, stream, folder, status):
    reader, writer = os.pipe()
    os.close(reader)
    result = run("check", data / folder, **{stream: writer})
    os.close(writer)
    assert result.returncode == status
    assert (result.stdout or result.stderr or "") == ""


def test_a_full_device_is_named(cli, data):
    result = cli("check", data, "--json", "/dev/full")
    assert result.returncode == 1
    assert "while writing /dev/full" in result.stderr


@pytest.mark.parametrize("home", [{}, {"HOME": "/dev/null"}], ids=["unknown user", "no folder"])
def test_a_user_needs_no_home(data, tmp_path, home):
    environment = {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path)} | home
    result = run("check", data, before="import pwd; pwd.getpwuid = {}.__getitem__", env=environment)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert len(list(tmp_path.glob("detector-home-*/.cache/detector/check/*/labels.jpg"))) == 1


def forget_the_user():
    pwd.getpwuid = {}.__getitem__
    for name in ("HOME", "USER", "LOGNAME", "DETECTOR_CACHE", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.pop(name, None)


@pytest.mark.parametrize("words", [WRITERS["eval"], "doctor"], ids=["eval", "doctor"])
def test_nor_does_one_who_runs_a_model(inputs, tmp_path, words):
    words = words.format(out=tmp_path, **inputs).split()
    command = Command(words, tmp_path / "log", {"TMPDIR": str(tmp_path)}, prepare=forget_the_user)
    assert command.wait() == 0, command.output


def test_whatever_a_command_prints_logs_or_raises_is_inert(cli, monkeypatch):
    def careless(args):
        print(EVIL)
        logger.info(some_of([EVIL]))
        logger.warning(EVIL)
        raise DataError(EVIL)

    monkeypatch.setattr(check, "run", careless)
    result = cli("check", ".")
    assert (result.stdout + result.stderr).count(r"cat\x1b[2J\x07\r\x9b\u202e") == 4
    assert [line[:10] for line in result.stderr.splitlines() if line.startswith("error")] == ["error: cat"]
    assert r"\nerror: forged" in result.stderr.splitlines()[0]


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(check, "run", lambda args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("check", ".")
