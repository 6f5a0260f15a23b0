import os
import platform
import sys
import time
from pathlib import Path

import pytest

from detector.files import cache_folder, write_text


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "scores")
    assert os.read(reader, 99) == b"scores"
    assert pipe.is_fifo()
    os.close(reader)


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(OSError, match="too long") as raised:
        write_text(path := tmp_path / ("n" * 250), "")
    assert raised.value.filename == str(path)


@pytest.mark.parametrize(
    ("system", "refusals", "content"), [("Windows", 3, "new"), ("Windows", 99, "old"), ("Linux", 1, "old")]
)
def test_a_rename_that_a_virus_scanner_refuses_is_retried(tmp_path, monkeypatch, system, refusals, content):
    (path := tmp_path / "file").write_text("old")
    attempts = []

    def scanned(source, target, replace=Path.replace):
        attempts.append(source)
        if len(attempts) <= refusals:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(Path, "replace", scanned)
    if content == "new":
        write_text(path, "new")
    else:
        with pytest.raises(PermissionError):
            write_text(path, "new")
    assert path.read_text() == content
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="each platform has a folder of its own")
def test_the_cache_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"
    monkeypatch.delenv("DETECTOR_CACHE")
    assert cache_folder() == tmp_path / "xdg/detector"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache/detector"
