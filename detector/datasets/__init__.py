"""Files on disk, read into one packed and checked index for each split. Nothing here imports torch."""

from typing import TYPE_CHECKING

from detector.lazy import lazy_names

if TYPE_CHECKING:
    from detector.choices import DEFAULT_VAL_FRACTION
    from detector.datasets.from_code import load_records
    from detector.datasets.images.store import ImageStore
    from detector.datasets.index import Dataset, Index, Record
    from detector.datasets.load import load_dataset
    from detector.datasets.summary import summarize
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "DEFAULT_VAL_FRACTION",
    "Dataset",
    "ImageStore",
    "Index",
    "Record",
    "load_dataset",
    "load_records",
    "summarize",
]
