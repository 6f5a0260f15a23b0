"""Passing a stream of predictions to writers."""

import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress

from loguru import logger

from detector.errors import Stopped
from detector.inference.frames import Prediction, may_overlap
from detector.inference.live import SourceLost
from detector.inference.overlap import one_behind
from detector.inference.writers import Quit, Writer, tally
from detector.runtime.signals import StopRequests


def write_predictions(batches: Generator[list[Prediction], None, None], writers: Sequence[Writer]) -> None:
    """Pass each prediction to all writers, and log what was found. A signal raises Stopped, with every file whole."""
    requests, started, frames, counts = StopRequests(), time.perf_counter(), 0, Counter[str]()
    lost, in_main_thread = None, any(writer.needs_main_thread for writer in writers)

    def write(batch: list[Prediction]) -> None:
        nonlocal frames
        while batch:  # Each is let go in its turn, with its annotated copy.
            prediction = batch.pop(0)
            frames += 1
            counts.update(prediction.detections.names)
            for writer in writers:
                writer.write(prediction)
            if requests.signal and in_main_thread:  # A window would wait for a key at each photo.
                return

    writing = one_behind(write, lambda batch: may_overlap(batch) and not in_main_thread)
    with requests.listening(), ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.close)
        try:
            with closing(batches), suppress(Quit), writing as hand_over:
                for batch in batches:
                    hand_over(batch)
                    if requests.signal:
                        break
        except SourceLost as error:  # What it gave until then is kept.
            lost = error
        milliseconds = 1000 * (time.perf_counter() - started) / frames
        images = "1 image" if frames == 1 else f"{frames:,} images"
        logger.info(f"Found {tally(counts) or 'nothing'} in {images}, at {milliseconds:.0f} ms each.")
        for writer in writers:
            writer.finish()
    if requests.signal:
        raise Stopped(requests.signal)
    if lost:
        raise lost
