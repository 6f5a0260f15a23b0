import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from detector.errors import RunError
from detector.inference import frames
from detector.inference.overlap import one_ahead
from detector.runtime.signals import StopRequests
from tests.inference.samples import write_picture


class Numbers:
    """A source that tells how far it has got, and whether it was closed."""

    def __init__(self, count=5, error=None):
        self.made, self.is_closed = [], False
        self.items = self._make(count, error)

    def _make(self, count, error):
        try:
            for number in range(count):
                self.made.append(number)
                yield number
            if error:
                raise error
        finally:
            self.is_closed = True


def test_an_error_comes_after_all_that_was_made_before_it():
    taken = []
    with pytest.raises(RunError, match="broke"):
        taken.extend(one_ahead(Numbers(error=RunError("broke")).items, lambda _: True))
    assert taken == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("may_overlap", "made"), [(True, [0, 1]), (False, [0])])
def test_closing_ends_the_thread_and_the_source(may_overlap, made):
    source, threads = Numbers(), set(threading.enumerate())
    items = one_ahead(source.items, lambda _: may_overlap)
    assert next(items) == 0
    items.close()
    assert source.made == made
    assert source.is_closed
    assert set(threading.enumerate()) <= threads


def test_nothing_is_begun_ahead_after_a_stop_signal():
    source = Numbers()
    with StopRequests().listening():
        signal.raise_signal(signal.SIGTERM)
        items = one_ahead(source.items, lambda _: True)
        next(items)
        items.close()
    assert source.made == [0]


def test_a_stream_decodes_two_batches_ahead_of_its_caller_and_no_more(small, tmp_path, monkeypatch):
    for number in range(12):
        write_picture(tmp_path / f"{number}.png")
    decoded, has_three_batches = [], threading.Event()

    def read_picture(path, pixel_range, read=frames.read_picture):
        decoded.append(path)
        if len(decoded) == 6:
            has_three_batches.set()
        return read(path, pixel_range)

    monkeypatch.setattr(frames, "read_picture", read_picture)
    stream = replace(small, batch_size=2).stream(tmp_path)
    next(stream)
    assert has_three_batches.wait(60)
    stream.close()
    assert len(decoded) == 6


OUTLIVING = """
import threading
from detector.inference.overlap import one_ahead

def numbers():
    return one_ahead((number for number in range(4)), lambda _: True)

next(abandoned := numbers())
threading.Thread(target=lambda: (threading.main_thread().join(), print(*numbers()))).start()
"""


def test_a_program_may_end_with_a_stream_open_or_read_one_after_its_main_thread():
    process = subprocess.run([sys.executable, "-c", OUTLIVING], capture_output=True, text=True, timeout=60)
    assert process.stdout == "0 1 2 3\n"
    assert process.stderr == ""
