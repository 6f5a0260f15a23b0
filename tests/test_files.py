import os

import pytest

from detector.files import write_text


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "scores")
    assert (os.read(reader, 99), pipe.is_fifo()) == (b"scores", True)
    os.close(reader)


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(OSError, match="too long") as raised:
        write_text(path := tmp_path / ("n" * 250), "")
    assert raised.value.filename == str(path)
