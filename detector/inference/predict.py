"""Passing a stream of predictions to writers."""

import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress

from loguru import logger

from detector.errors import Stopped
from detector.inference.frames import Prediction
from detector.inference.live import SourceLost
from detector.inference.writers import Quit, Writer, tally
from detector.runtime.signals import StopRequests


def write_predictions(predictions: Generator[Prediction, None, None], writers: Sequence[Writer]) -> None:
    """Pass each prediction to all writers, and log what was found. A signal raises Stopped, with every file whole."""
    requests, started, frames, counts = StopRequests(), time.perf_counter(), 0, Counter[str]()
    lost = None
    with requests.listening(), ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.close)
        try:
            with closing(predictions), suppress(Quit):
                for prediction in predictions:
                    frames += 1
                    counts.update(prediction.detections.names)
                    for writer in writers:
                        writer.write(prediction)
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
