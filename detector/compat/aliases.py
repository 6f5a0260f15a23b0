"""Making `import yolox` give the stand-ins, whether or not the real package is installed."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType

from loguru import logger

from detector.compat.checkout import Checkout
from detector.compat.stock import blocks, datasets, exp, inference, loaders, models, utils


def _pick(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


_DATA = {
    **_pick(datasets, "Dataset CacheDataset COCODataset MOTDataset VOCDetection AnnotationTransform"),
    **_pick(datasets, "COCO_CLASSES VOC_CLASSES cache_read_img get_yolox_datadir"),
    **_pick(loaders, "TrainTransform ValTransform MosaicDetection"),
    **_pick(loaders, "DataLoader InfiniteSampler YoloBatchSampler worker_init_reset_seed"),
    **_pick(inference, "preproc"),
}
_EXP = _pick(exp, "Exp get_exp get_exp_by_file get_exp_by_name") | {"BaseExp": exp.Exp}
_MODELS = _pick(models, "CSPDarknet YOLOFPN YOLOPAFPN YOLOX YOLOXHead")
_BLOCKS = _pick(
    blocks, "BaseConv Bottleneck CSPLayer DWConv Focus ResLayer SiLU SPPBottleneck get_activation"
)
_UTILS = {
    **_pick(utils, "get_local_rank get_rank get_world_size is_main_process wait_for_the_master"),
    **_pick(utils, "LRScheduler freeze_module mkdir replace_module time_synchronized"),
    **_pick(inference, "postprocess demo_postprocess multiclass_nms nms bboxes_iou xyxy2cxcywh xyxy2xywh"),
    **_pick(inference, "fuse_model get_model_info vis"),
}

# Each package, its inner modules, and its names. An inner module offers all that its package does.
_PACKAGES = (
    ("exp", "base_exp yolox_base build default", _EXP),
    ("models", "yolox yolo_head yolo_pafpn yolo_fpn darknet network_blocks", _MODELS | _BLOCKS),
    ("data", "data_augment dataloading samplers datasets", _DATA),
    ("data.datasets", "coco voc mot mosaicdetection datasets_wrapper coco_classes voc_classes", _DATA),
    ("evaluators", "coco_evaluator voc_evaluator", _pick(loaders, "COCOEvaluator VOCEvaluator")),
    ("utils", "boxes demo_utils dist lr_scheduler model_utils visualize", _UTILS),
)
_MODULES: dict[str, Mapping[str, object]] = {
    "yolox": {},
    **{f"yolox.{package}": names for package, _, names in _PACKAGES},
    **{f"yolox.{package}.{inner}": names for package, inners, names in _PACKAGES for inner in inners.split()},
    **{f"yolox.exp.default.{name}": {"Exp": preset} for name, preset in exp.PRESETS.items()},
}


class _StandIns(MetaPathFinder, Loader):
    def __init__(self, for_scripts: bool) -> None:
        self.for_scripts = for_scripts

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="detector.compat", is_package=True) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])
        if self.for_scripts and (checkout := Checkout.find(sys.path)):
            _complete(module, checkout)
        # `import yolox` alone reaches `yolox.exp.Exp` in many a file.
        for name in _MODULES:
            if name.rpartition(".")[0] == module.__name__:
                __import__(name)


_FOR_FILES, _FOR_SCRIPTS = _StandIns(for_scripts=False), _StandIns(for_scripts=True)


def _complete(module: ModuleType, checkout: Checkout) -> None:
    """Let the user's own package supply what has no stand-in, such as a fork's tracker, and its class names."""
    module.__path__ = [str(checkout.path_of(module.__name__))]
    if module.__name__ == "yolox":
        logger.warning(checkout.base_is_not_run())
        return
    vars(module)["__getattr__"] = partial(_from_checkout, checkout, module.__name__)
    for constant in vars(module).keys() & {"COCO_CLASSES", "VOC_CLASSES"}:
        if names := checkout.class_names(constant):
            setattr(module, constant, names)


def _from_checkout(checkout: Checkout, within: str, name: str) -> object:
    home = None if name.startswith("__") else checkout.module_defining(name, within)
    if home is None:
        raise AttributeError(f"{within} has no {name!r}, among the stand-ins or in {checkout.package}.")
    if home not in _MODULES:
        return getattr(import_module(home), name)
    # A stand-in has this file's module name, so the file runs under another one.
    alias = f"{home}_of_checkout"
    if alias not in sys.modules:
        loader = SourceFileLoader(alias, f"{checkout.path_of(home)}.py")
        module = module_from_spec(ModuleSpec(alias, loader))
        module.__file__ = loader.path
        loader.exec_module(module)
        sys.modules[alias] = module
    return getattr(sys.modules[alias], name)


def install_for_scripts() -> None:
    """Make `import yolox` give the stand-ins for good, completed from the user's own package if there is one."""
    if _FOR_SCRIPTS not in sys.meta_path:
        install()
        _take_modules()  # Those that an experiment file has imported are not completed.
        sys.meta_path[sys.meta_path.index(_FOR_FILES)] = _FOR_SCRIPTS


def install() -> Callable[[], None]:
    """Make `import yolox` give the stand-ins, and return a function that undoes it.

    Files import inside their methods, so it lasts until then.
    """
    if _FOR_FILES in sys.meta_path or _FOR_SCRIPTS in sys.meta_path:
        return lambda: None
    real = _take_modules()
    sys.meta_path.insert(0, _FOR_FILES)
    # YOLOX is run from a checkout that is on the path, and files import `exps.base` or `my_data` from it.
    added = {""}.difference(sys.path)
    sys.path += added

    def undo() -> None:
        if _FOR_SCRIPTS in sys.meta_path:  # The file itself has asked for them to stay.
            return
        sys.meta_path.remove(_FOR_FILES)
        sys.path[:] = [folder for folder in sys.path if folder not in added]
        _take_modules()
        sys.modules.update(real)

    return undo


def were_imported() -> bool:
    """Return whether anything has imported `yolox` since `install`."""
    return "yolox" in sys.modules


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "yolox"}
