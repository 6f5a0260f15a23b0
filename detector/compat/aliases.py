"""Making `import yolox` give the stand-ins, whether or not the real package is installed."""

import sys
from collections.abc import Callable, Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from detector.compat.stock import datasets, exp, loaders, models, utils


def _pick(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


_DATA = {
    **_pick(datasets, "Dataset CacheDataset COCODataset MOTDataset VOCDetection AnnotationTransform"),
    **_pick(datasets, "COCO_CLASSES VOC_CLASSES cache_read_img get_yolox_datadir"),
    **_pick(loaders, "TrainTransform ValTransform MosaicDetection"),
    **_pick(loaders, "DataLoader InfiniteSampler YoloBatchSampler worker_init_reset_seed"),
}
_MODELS = _pick(models, "CSPDarknet YOLOFPN YOLOPAFPN YOLOX YOLOXHead")
_RANKS = _pick(utils, "get_local_rank get_rank get_world_size is_main_process wait_for_the_master")

# Each package, its inner modules, and its names. An inner module offers all that its package does.
_PACKAGES = (
    ("exp", "base_exp yolox_base build default", _pick(exp, "Exp get_exp") | {"BaseExp": exp.Exp}),
    ("models", "yolox yolo_head yolo_pafpn yolo_fpn darknet", _MODELS),
    ("data", "data_augment dataloading samplers datasets", _DATA),
    ("data.datasets", "coco voc mot mosaicdetection datasets_wrapper coco_classes voc_classes", _DATA),
    ("evaluators", "coco_evaluator voc_evaluator", _pick(loaders, "COCOEvaluator VOCEvaluator")),
    ("utils", "dist lr_scheduler model_utils", _pick(utils, "LRScheduler freeze_module") | _RANKS),
)
_MODULES: dict[str, Mapping[str, object]] = {
    "yolox": {},
    **{f"yolox.{package}": names for package, _, names in _PACKAGES},
    **{f"yolox.{package}.{inner}": names for package, inners, names in _PACKAGES for inner in inners.split()},
    **{f"yolox.exp.default.{name}": {"Exp": preset} for name, preset in exp.PRESETS.items()},
}


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="detector.compat", is_package=True) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])
        # `import yolox` alone reaches `yolox.exp.Exp` in many a file.
        for name in _MODULES:
            if name.rpartition(".")[0] == module.__name__:
                __import__(name)


_STAND_INS = _StandIns()


def install() -> Callable[[], None]:
    """Make `import yolox` give the stand-ins, and return a function that undoes it.

    Files import inside their methods, so it lasts until then.
    """
    if _STAND_INS in sys.meta_path:
        return lambda: None
    real = _take_modules()
    sys.meta_path.insert(0, _STAND_INS)
    # YOLOX is run from a checkout that is on the path, and files import `exps.base` or `my_data` from it.
    added = {""}.difference(sys.path)
    sys.path += added

    def undo() -> None:
        sys.meta_path.remove(_STAND_INS)
        sys.path[:] = [folder for folder in sys.path if folder not in added]
        _take_modules()
        sys.modules.update(real)

    return undo


def were_imported() -> bool:
    """Return whether anything has imported `yolox` since `install`."""
    return "yolox" in sys.modules


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "yolox"}
