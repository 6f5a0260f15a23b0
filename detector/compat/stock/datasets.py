"""Stands in for the datasets of `yolox.data`. Building one touches no file."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch.utils.data
from numpy.typing import NDArray
from pycocotools.coco import COCO

from detector.checkpoint.coco_classes import COCO_CLASSES as COCO_CLASSES
from detector.compat.stock.arguments import stock_arguments
from detector.datasets.discovery.draft import ImageSearch, SplitReader
from detector.datasets.discovery.folders import Folder
from detector.datasets.formats.coco import CocoReader
from detector.datasets.formats.sidecars import Sidecars, read_class_names
from detector.datasets.formats.voc import VocReader
from detector.datasets.images.decode import read_image
from detector.datasets.index import Id, Index
from detector.datasets.load import read_split
from detector.errors import DataError
from detector.images import Image, Size
from detector.standalone import fitted_size, letterbox, letterbox_ratio

_VOC_NAMES = """aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
pottedplant sheep sofa train tvmonitor"""
VOC_CLASSES = tuple(_VOC_NAMES.split())

_T = TypeVar("_T")


def get_yolox_datadir() -> str:
    """Return the folder that holds YOLOX's datasets: YOLOX_DATADIR, or else ./datasets."""
    return os.environ.get("YOLOX_DATADIR") or str(Path("datasets").absolute())


def _unchanged(method: _T) -> _T:
    return method


def cache_read_img(use_cache: bool = True) -> Callable[[_T], _T]:
    """Return a decorator that changes nothing, since our own loader caches images."""
    return _unchanged


@stock_arguments
class Dataset(torch.utils.data.Dataset[Any]):
    """The base of custom datasets."""

    mosaic_getitem = resize_getitem = staticmethod(_unchanged)
    cache, cache_type = False, "ram"

    def __init__(self, input_dimension: Size, mosaic: bool = True) -> None:
        self.input_dim, self.enable_mosaic = input_dimension[:2], mosaic


@stock_arguments
class CacheDataset(Dataset):
    """The base of custom datasets that ask for a cache."""

    def __init__(
        self,
        input_dimension: Size,
        num_imgs: int | None = None,
        data_dir: str | None = None,
        cache_dir_name: str | None = None,
        path_filename: Sequence[str] | None = None,
        cache: bool = False,
        cache_type: str = "ram",
    ) -> None:
        super().__init__(input_dimension)
        self.cache, self.cache_type = cache, cache_type


@dataclass(eq=False)
class StockDataset(Dataset, ABC):
    """Says where its files are. It reads them itself only when a script or a subclass asks for samples."""

    data_dir: Any = None

    @abstractmethod
    def source(self) -> SplitReader:
        """Return the reader of its annotations."""

    @cached_property
    def _index(self) -> Index:
        try:
            return read_split(self.source(), "train")[0]
        except DataError:  # A test set may have no boxes. Any other fault is raised again.
            return read_split(self.source(), "test")[0]

    @cached_property
    def _classes(self) -> tuple[str, ...]:
        return self._index.classes

    def __len__(self) -> int:
        # Only a sampler asks. An override may yet move the data; if not, reading it in earnest says what is wrong.
        with suppress(DataError):
            return len(self._index)
        return 1

    def load_anno(self, index: int) -> NDArray[np.float64]:
        """Return an image's boxes as (n, 5): x1, y1, x2, y2, class."""
        return np.column_stack(self._index.targets(index))

    def pull_item(self, index: int) -> tuple[Image, NDArray[np.float64], Size, Any]:
        """Return an image's BGR pixels, its boxes, its (height, width) and its id."""
        image = read_image(self._index.path(index), apply_exif=bool(self._index.apply_exif[index]))
        return image, self.load_anno(index), image.shape[:2], self._index.image_id(index)

    def __getitem__(self: Any, index: int) -> tuple[Any, Any, tuple[Any, ...], NDArray[Any]]:
        """Return `pull_item` through `preproc`, or else fitted into `img_size`, with the id in an array."""
        image, labels, info, image_id = self.pull_item(range(len(self._index))[index])
        if self.preproc is not None:
            image, labels = self.preproc(image, labels, self.img_size)
        else:
            labels = np.column_stack(
                [labels[:, :4] * letterbox_ratio(image.shape, self.img_size), labels[:, 4:]]
            )
            image = letterbox(image, self.img_size, fitted_size(image.shape, self.img_size))
        return image, labels, info, np.array(image_id, ndmin=1)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} has no {name!r} here, since our own readers load the data. It offers "
            "dataset[i], pull_item(i), load_anno(i) and _classes, and for COCO's format coco, ids and class_ids."
        )


@stock_arguments
@dataclass(eq=False)
class COCODataset(StockDataset):
    """A COCO annotation file in `data_dir`/annotations, with its images in `data_dir`/`name`."""

    json_file: Any = "instances_train2017.json"
    name: Any = "train2017"
    img_size: Size = (416, 416)
    preproc: Any = None
    cache: bool = False
    cache_type: str = "ram"

    usual_folder = "COCO"

    def __post_init__(self) -> None:
        if self.data_dir is None:
            self.data_dir = str(Path(get_yolox_datadir(), self.usual_folder))

    def source(self) -> CocoReader:
        file = _existing(Path(self.data_dir, "annotations", self.json_file))
        images = Path(self.data_dir, self.name).absolute()
        # Where the file names are whole paths, `images` means nothing, and may be anywhere or nowhere.
        searched = images if images.is_dir() and (self.data_dir or self.name) else file.parent
        return CocoReader(ImageSearch((Folder(searched),), (images,)), file)

    @cached_property
    def coco(self) -> COCO:
        """The annotation file as pycocotools reads it, without our repairs."""
        return COCO(str(self.source().file))

    @cached_property
    def ids(self) -> list[Id]:
        """Each image's id."""
        return [self._index.image_id(i) for i in range(len(self._index))]

    @cached_property
    def class_ids(self) -> list[Id]:
        """Each class's category id."""
        return list(self._index.category_ids)


@stock_arguments
@dataclass(eq=False)
class MOTDataset(COCODataset):
    """The trackers' dataset, which is COCO's format under other default names."""

    json_file: Any = "train_half.json"
    name: Any = "train"
    img_size: Size = (608, 1088)

    usual_folder = "mot"

    def __getitem__(self, index: int) -> tuple[Any, Any, tuple[Any, ...], NDArray[Any]]:
        """Return the sample with the frame's number, its video's id and its file name after the size."""
        image, labels, info, image_id = super().__getitem__(index)
        frame = self.coco.imgs[image_id.item()]
        return image, labels, (*info[:2], frame["frame_id"], frame["video_id"], frame["file_name"]), image_id


@stock_arguments
@dataclass(frozen=True)
class AnnotationTransform:
    """How VOC's classes are numbered, and whether difficult boxes are trained on."""

    class_to_ind: Mapping[str, int] | None = None
    keep_difficult: bool = True


@stock_arguments
@dataclass(eq=False)
class VOCDetection(StockDataset):
    """The (year, list) `image_sets` of a VOCdevkit folder."""

    image_sets: Sequence[tuple[Any, Any]] = (("2007", "trainval"), ("2012", "trainval"))
    img_size: Size = (416, 416)
    preproc: Any = None
    target_transform: AnnotationTransform = AnnotationTransform()
    dataset_name: str = "VOC0712"
    cache: bool = False
    cache_type: str = "ram"

    def source(self) -> VocReader:
        root = Path(self.data_dir).absolute()
        lists = [(root / f"VOC{year}", f"{name}.txt") for year, name in self.image_sets]
        years = dict.fromkeys(year for year, _ in lists)
        files = tuple(_existing(year / "ImageSets" / "Main" / name) for year, name in lists)
        labels, images = (
            tuple(Folder(_existing(y / n)) for y in years) for n in ("Annotations", "JPEGImages")
        )
        return VocReader(ImageSearch(images, (root,)), Sidecars(root, labels, files), self.declared_classes())

    def declared_classes(self) -> tuple[str, ...]:
        """Return the classes in the order that `class_to_ind` or classes.txt states, if either does."""
        if positions := self.target_transform.class_to_ind:
            if sorted(positions.values()) != list(range(len(positions))):
                raise DataError("class_to_ind must give each class a number of its own, counting from 0.")
            return tuple(sorted(positions, key=positions.__getitem__))
        names = Path(self.data_dir, "classes.txt")
        return read_class_names(names) if names.is_file() else ()


def _existing(path: Path) -> Path:
    if not path.exists():
        raise DataError(f"There is no {path.absolute()}. Set YOLOX_DATADIR or data_dir, or correct the path.")
    return path.absolute()
