"""Reading the loader and the evaluator that a file builds: their dataset, and their arguments as settings."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.utils.data as torch_data

from detector.compat.attributes import SHARED
from detector.compat.file import YoloxFile, additions
from detector.compat.stock import loaders
from detector.compat.stock.exp import call
from detector.compat.stock.loaders import COCOEvaluator, Evaluator, VOCEvaluator
from detector.datasets.discovery.folders import SPLITS
from detector.errors import SettingError, some_of
from detector.pixels import PixelFormat

_EVAL_DATA_HOOKS = ("get_eval_loader", "get_eval_dataset")
HOOKS = ("get_data_loader", "get_dataset", "get_evaluator", *_EVAL_DATA_HOOKS)

_T = TypeVar("_T")
_SHUFFLERS = (loaders.InfiniteSampler, torch_data.RandomSampler)
_IN_ORDER = (torch_data.SequentialSampler, torch_data.DistributedSampler)
_BATCH = 64


@dataclass(frozen=True)
class Pipeline:
    """What a file's hooks build for one split: the dataset, and how it is loaded and scored."""

    dataset: Any
    settings: dict[str, Any]
    """Where its arguments are not simply the file's attributes."""
    pixels: PixelFormat | None
    scored_as_voc: bool = False


def read_pipeline(file: YoloxFile, split: str) -> Pipeline:
    """Call the file's hooks for one split, and read what they build. Call it while the file is running."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # It never starts any workers.
        return _training(file) if split == "train" else _evaluation(file, testdev=split == "test")


def splits_to_read(file: YoloxFile, wanted: Collection[str]) -> list[str]:
    """Return the `wanted` splits, and the training split too if it alone shows the pixel format."""
    needs_train = file.overrides("get_data_loader") and not file.overrides(*_EVAL_DATA_HOOKS)
    return [split for split in SPLITS if split in wanted or (split == "train" and needs_train)]


def pixels_of(file: YoloxFile, pipelines: Mapping[str, Pipeline]) -> PixelFormat | None:
    """Return the pixel format that the file's transforms state, or None for YOLOX's present one.

    A hook that the file leaves to its base follows the others, as the base of its time did.
    """
    formats = {
        split: pipeline.pixels
        for split, pipeline in pipelines.items()
        if pipeline.pixels or file.overrides(*(["get_data_loader"] if split == "train" else _EVAL_DATA_HOOKS))
    }
    stated = [pixels for pixels in formats.values() if pixels is not None]
    if len({*formats.values()}) > 1:
        file.warn(f"its transforms disagree about the pixels. Training and evaluation both use {stated[0]}.")
    return stated[0] if stated else None


def _training(file: YoloxFile) -> Pipeline:
    file.forget("dataset")
    built = call(file.exp.get_data_loader, _BATCH, False, no_aug=False, cache_img=None)
    loader = _checked_loader(file, built)
    dataset, batches = loader.dataset, loader.batch_sampler
    settings = {"data_num_workers": loader.num_workers, "mosaic_prob": 0} | _sampling(file, loader)
    transform = getattr(dataset, "preproc", None)
    if isinstance(dataset, loaders.MosaicDetection):
        mosaic = _stock(dataset, loaders.MosaicDetection)
        dataset, settings["input_size"] = mosaic.dataset, mosaic.img_size
        if mosaic.mosaic and getattr(batches, "mosaic", True):
            settings |= _mosaic(file, mosaic)
    transform = _stock(transform, loaders.TrainTransform)
    settings |= {"flip_prob": transform.flip_prob, "hsv_prob": transform.hsv_prob}
    if transform.max_labels is not None:
        file.warn(f"max_labels={transform.max_labels} is not applied: every box is trained on.")
    if transform.p != loaders.TrainTransform.p:
        file.warn(f"TrainTransform's p={transform.p} has no effect, and had none in YOLOX.")
    if isinstance(cache := getattr(dataset, "cache", None), bool | str) and cache:
        settings["cache"] = getattr(dataset, "cache_type", None) or "ram"
    if size := getattr(batches, "input_dimension", None):
        settings["input_size"] = size
    return Pipeline(dataset, _departures(file, settings), transform.pixels)


def _mosaic(file: YoloxFile, mosaic: loaders.MosaicDetection) -> dict[str, Any]:
    if mosaic.perspective:
        file.warn(f"perspective={mosaic.perspective} is not applied: the mosaic's map is affine.")
    names = "degrees", "translate", "shear", "enable_mixup", "mosaic_prob", "mixup_prob"
    return {name: getattr(mosaic, name) for name in names} | {
        "mosaic_scale": mosaic.scale or mosaic.mosaic_scale,
        "mixup_scale": mosaic.mscale or mosaic.mixup_scale,
    }


def _sampling(file: YoloxFile, loader: torch_data.DataLoader[Any]) -> dict[str, Any]:
    batches: Any = loader.batch_sampler
    if type(batches) not in (loaders.YoloBatchSampler, torch_data.BatchSampler):
        file.warn(f"the batch sampler {type(batches).__name__} is not used: batches are drawn uniformly.")
        return {}
    if batches.batch_size != _BATCH:
        file.warn("get_data_loader changes the batch size that it is given, but -b alone decides it.")
    sampler = batches.sampler
    if sampler is not None and (type(sampler) not in _SHUFFLERS or not getattr(sampler, "shuffle", True)):
        file.warn(f"this {type(sampler).__name__} is not used: the images are shuffled uniformly.")
    if not isinstance(sampler, loaders.InfiniteSampler):
        return {}
    if sampler.size != len(loader.dataset):  # type: ignore[arg-type]
        file.warn(f"InfiniteSampler's size={sampler.size} is not applied: all images are trained on.")
    return {"seed": sampler.seed} if sampler.seed else {}


def _evaluation(file: YoloxFile, testdev: bool) -> Pipeline:
    exp, settings = file.exp, dict[str, Any]()
    evaluator = call(exp.get_evaluator, _BATCH, False, testdev=testdev, legacy=False)
    if not isinstance(evaluator, Evaluator) or additions(evaluator, COCOEvaluator):
        file.warn(
            f"the evaluator {type(evaluator).__name__} is not run: its data is scored with COCO's metrics."
        )
    if isinstance(evaluator, Evaluator):
        loader = evaluator.dataloader
        settings.update(test_size=evaluator.img_size, test_conf=evaluator.confthre, nmsthre=evaluator.nmsthre)
        if evaluator.num_classes != exp.num_classes:
            file.warn(f"the evaluator's num_classes={evaluator.num_classes} is not applied: all are scored.")
    else:
        loader = call(exp.get_eval_loader, _BATCH, False, testdev=testdev, legacy=False)
    loader = _checked_loader(file, loader)
    if type(loader.sampler) not in _IN_ORDER + _SHUFFLERS:
        file.warn(f"this {type(loader.sampler).__name__} is not used: all validation images are scored.")
    dataset = loader.dataset
    size = settings.get("test_size", exp.test_size)
    if _plain(getattr(dataset, "img_size", size)) != _plain(size):
        file.warn(f"the validation data's img_size is not applied: the test size is {size}.")
    transform = _stock(getattr(dataset, "preproc", None) or loaders.ValTransform(), loaders.ValTransform)
    if tuple(transform.swap) != loaders.ValTransform.swap:
        raise SettingError(f"ValTransform's swap={transform.swap} cannot be applied: channels come first.")
    is_voc = isinstance(evaluator, VOCEvaluator)
    return Pipeline(dataset, _departures(file, settings), transform.pixels, is_voc)


def _checked_loader(file: YoloxFile, loader: object) -> torch_data.DataLoader[Any]:
    if not isinstance(loader, torch_data.DataLoader):
        raise SettingError(f"a loader must be YOLOX's or torch's DataLoader, not a {type(loader).__name__}.")
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, torch_data.SubsetRandomSampler | Sequence) and len(sampler) < len(loader.dataset):  # type: ignore[arg-type]
        raise SettingError(
            f"the loader's {type(sampler).__name__} chooses some of the images, but all would be used. Give each "
            "split an annotation file of its own."
        )
    unused = additions(loader, loaders.DataLoader)
    if loader.collate_fn is not torch_data.default_collate:
        unused.append("collate_fn")
    if loader.worker_init_fn not in (None, loaders.worker_init_reset_seed):
        unused.append("worker_init_fn")
    if unused:
        file.warn(f"the loader's {some_of(unused)} is never called: batches come from our own loader.")
    return loader


def _stock(thing: object, kind: type[_T]) -> _T:
    if isinstance(thing, kind) and not additions(thing, kind):
        return thing
    found = "nothing" if thing is None else f"the custom {type(thing).__name__}"
    raise SettingError(
        f"the loader needs YOLOX's stock {kind.__name__}, but has {found}, which we cannot run. "
        "docs/migration.md says what to use instead."
    )


def _departures(file: YoloxFile, settings: dict[str, Any]) -> dict[str, Any]:
    """An attribute that is merely passed on stays as it was: a default, or the file's own choice."""
    return {
        name: value
        for name, value in settings.items()
        if name not in SHARED or _plain(value) != _plain(getattr(file.exp, name))
    }


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
