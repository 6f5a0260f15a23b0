"""Methods of our `Exp` that a YOLOX file defines, such as `get_loss`. They work as they do in our own files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from detector.compat import aliases
from detector.compat.experiment import TranslatedExp
from detector.compat.file import YoloxFile, running
from detector.compat.stock import exp as stock
from detector.data import Transform
from detector.structures import Sample


def experiment_of(file: YoloxFile) -> TranslatedExp:
    """Return the file's experiment. A method that the file's YOLOX hooks call is its helper, whatever its name."""
    names = [name for name in stock.OUR_METHODS if file.overrides(name) and name not in file.helpers]
    kind = type("TranslatedExp", (TranslatedExp,), {name: _calling_the_file(name) for name in names})
    return (kind if names else TranslatedExp)(file)


def _calling_the_file(name: str) -> Callable[..., Any]:
    def method(self: TranslatedExp, *arguments: Any) -> Any:
        if name == "get_data":  # The file's loaders still say how to augment.
            self._read(arguments[1])
        token = stock.inherited.set(partial(getattr, super(type(self), self)))
        try:
            with running(self._file.path):
                result = getattr(self.as_the_file_sees_it(), name)(*arguments)
        finally:
            stock.inherited.reset(token)
        return _WithStandIns(result) if name == "get_transform" and callable(result) else result

    method.__name__ = name
    return method


@dataclass(frozen=True)
class _WithStandIns:
    """A transform that a spawned worker can unpickle, although its code imports `yolox`."""

    transform: Transform

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return self.transform(sample, rng)

    def __reduce__(self) -> tuple[Callable[[bytes], Transform], tuple[bytes]]:
        return _revive, (cloudpickle.dumps(self.transform),)


def _revive(transform: bytes) -> Transform:
    aliases.install()
    return cloudpickle.loads(transform)
