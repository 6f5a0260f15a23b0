"""Making `import yolox` give the stand-ins, whether or not the real package is installed."""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from detector.compat.stock import datasets, evaluators, exp, loaders, models, presets, utils

_DATA = {name: vars(module)[name] for module in (datasets, loaders) for name in module.NAMES}

# Files import from inner modules too. Each of those offers all that its package does.
_PACKAGES = (
    (
        "exp",
        "base_exp yolox_base build default",
        {"Exp": exp.Exp, "BaseExp": exp.Exp, "get_exp": presets.get_exp},
    ),
    ("models", "yolox yolo_head yolo_pafpn yolo_fpn darknet", {n: vars(models)[n] for n in models.NAMES}),
    ("data", "data_augment dataloading samplers datasets", _DATA),
    ("data.datasets", "coco voc mot mosaicdetection datasets_wrapper coco_classes voc_classes", _DATA),
    ("evaluators", "coco_evaluator voc_evaluator", {n: vars(evaluators)[n] for n in evaluators.NAMES}),
    ("utils", "dist lr_scheduler model_utils", {name: vars(utils)[name] for name in utils.NAMES}),
)
_MODULES = {
    "yolox": {},
    **{
        ".".join(filter(None, ("yolox", package, inner))): names
        for package, inners, names in _PACKAGES
        for inner in ("", *inners.split())
    },
    **{f"yolox.exp.default.{name}": {"Exp": preset} for name, preset in presets.PRESETS.items()},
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
    """Returns the way to undo it. Files import inside their methods, so otherwise it lasts."""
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
    return "yolox" in sys.modules


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "yolox"}
