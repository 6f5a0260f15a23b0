import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from detector.errors import RunError
from detector.inference import frames
from detector.inference.overlap import one_ahead, one_behind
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


def test_work_goes_on_behind_the_caller_and_is_finished_after_an_error():
    done, has_returned = [], threading.Event()

    def work(item):
        assert has_returned.wait(60)
        done.append(item)

    def fail_after_two():
        with one_behind(work, lambda _: True) as hand_over:
            hand_over(0)
            has_returned.set()
            hand_over(1)
            raise RunError("broke")

    with pytest.raises(RunError, match="broke"):
        fail_after_two()
    assert done == [0, 1]


@pytest.mark.parametrize("failing", [0, 1, 2, 3])
def test_no_work_follows_work_that_failed(failing):
    begun = []

    def work(item):
        begun.append(item)
        if item == failing:
            raise RunError("broke")

    with pytest.raises(RunError, match="broke"), one_behind(work, lambda item: item != 2) as hand_over:
        list(map(hand_over, range(4)))
    assert begun == list(range(failing + 1))


def test_a_stream_decodes_one_batch_ahead_of_its_caller_and_no_more(small, tmp_path, monkeypatch):
    for number in range(12):
        write_picture(tmp_path / f"{number}.png")
    decoded, has_two_batches = [], threading.Event()

    def read_picture(path, pixel_range, read=frames.read_picture):
        decoded.append(path)
        if len(decoded) == 4:
            has_two_batches.set()
        return read(path, pixel_range)

    monkeypatch.setattr(frames, "read_picture", read_picture)
    stream = replace(small, batch_size=2).stream(tmp_path)
    next(stream)
    assert has_two_batches.wait(60)
    stream.close()
    assert len(decoded) == 4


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
