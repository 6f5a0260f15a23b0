"""Stands in for `yolox.exp` and its presets. The hooks serve files that call `super()` or override only some."""

import inspect
import random
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detector.compat.stock import loaders
from detector.compat.stock.arguments import stock_arguments
from detector.compat.stock.datasets import COCODataset
from detector.compat.stock.loaders import COCOEvaluator, DataLoader, TrainTransform, ValTransform
from detector.compat.stock.models import YOLOFPN, YOLOPAFPN, YOLOX, YOLOXHead
from detector.compat.stock.utils import LRScheduler
from detector.data.multiscale import size_in_strides
from detector.errors import SettingError
from detector.exp import experiment
from detector.exp.loading import blaming, run_file
from detector.exp.parse import parse_overrides, parsed_like
from detector.exp.settings import Defaults, Settings
from detector.images import MAX_STRIDE, Size
from detector.models import ARCHITECTURES
from detector.optim.schedules import ScheduleName


class YoloxDefaults(Defaults):
    """YOLOX's defaults, where ours differ or follow from the model and the run's length."""

    data_num_workers: int = 4
    multiscale_range: Any = 5
    mosaic_prob: float = 1.0
    mosaic_scale: tuple[float, float] = (0.1, 2.0)
    enable_mixup: bool = True
    degrees: float = 10.0
    shear: float = 2.0
    warmup_epochs: float = 5.0
    no_aug_epochs: int = 15
    basic_lr_per_img: float = 0.01 / 64
    weight_decay: float = 5e-4
    eval_interval: int = 10
    test_size: Size = (640, 640)
    output_dir: str = "YOLOX_outputs"
    save_history_ckpt: bool = True


@stock_arguments
class Exp(YoloxDefaults):
    """YOLOX's base experiment, with its attributes and hooks."""

    depth, width, act, input_size = Settings.depth, Settings.width, Settings.act, Settings.input_size
    translate, mixup_prob, mixup_scale = Settings.translate, Settings.mixup_prob, Settings.mixup_scale
    hsv_prob, flip_prob = Settings.hsv_prob, Settings.flip_prob
    max_epoch, warmup_lr, min_lr_ratio = Settings.max_epoch, Settings.warmup_lr, Settings.min_lr_ratio
    scheduler: ScheduleName = "yoloxwarmcos"
    momentum, ema = Settings.momentum, Settings.ema
    print_interval, test_conf, nmsthre = Settings.print_interval, Settings.test_conf, Settings.nmsthre
    num_classes, exp_name = 80, "yolox_base"
    train_ann, val_ann, test_ann = (f"instances_{split}2017.json" for split in ("train", "val", "test"))
    scale, mscale, perspective = (0.1, 2.0), (0.8, 1.6), 0.0  # 2021's.
    seed: int | None = None
    data_dir: str | None = None
    dataset: Any = None

    def __init__(self) -> None:
        """Take no arguments. A class that a file mixes in is initialised too."""
        super().__init__()

    def merge(self, cfg_list: Sequence[str]) -> None:
        """Apply a list of alternating names and values from a command line."""
        for name, text in parse_overrides(cfg_list).items():
            setattr(self, name, parsed_like(getattr(self, name), name, text))

    def get_model(self) -> YOLOX:
        """Return the network, which is built once, in training mode."""
        if getattr(self, "model", None) is None:
            head = YOLOXHead(self.num_classes, self.width, act=self.act)
            self.model = YOLOX(YOLOPAFPN(self.depth, self.width, act=self.act), head)
        for norm in self.model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.eps, norm.momentum = 1e-3, 0.03
        self.model.head.initialize_biases(0.01)
        return self.model.train()

    def get_dataset(self, cache: bool = False, cache_type: str = "ram") -> Any:
        """Return the training dataset."""
        images = "train2017"
        return COCODataset(self.data_dir, self.train_ann, images, self.input_size, None, cache, cache_type)

    def get_data_loader(
        self, batch_size: int, is_distributed: bool, no_aug: bool = False, cache_img: Any = None
    ) -> DataLoader:
        """Return a loader that records the training dataset and its augmentation."""
        if self.dataset is None:
            self.dataset = call(self.get_dataset, cache=False, cache_type=cache_img)
        self.dataset = loaders.MosaicDetection(
            self.dataset,
            self.input_size,
            preproc=TrainTransform(flip_prob=self.flip_prob, hsv_prob=self.hsv_prob),
            degrees=self.degrees,
            translate=self.translate,
            mosaic_scale=_either(self, "mosaic_scale", "scale"),
            mixup_scale=_either(self, "mixup_scale", "mscale"),
            shear=self.shear,
            enable_mixup=self.enable_mixup,
            mosaic_prob=self.mosaic_prob,
            mixup_prob=self.mixup_prob,
            perspective=self.perspective,
        )
        batches: Any = loaders.YoloBatchSampler(None, batch_size, mosaic=not no_aug)
        return DataLoader(self.dataset, batch_sampler=batches, num_workers=self.data_num_workers)

    def get_eval_dataset(self, testdev: bool = False, legacy: bool = False) -> Any:
        """Return the validation dataset, or with `testdev` the test dataset."""
        file, folder = (self.test_ann, "test2017") if testdev else (self.val_ann, "val2017")
        return COCODataset(self.data_dir, file, folder, self.test_size, ValTransform(legacy=legacy))

    def get_eval_loader(
        self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False
    ) -> DataLoader:
        """Return a loader over the dataset to evaluate on."""
        return DataLoader(call(self.get_eval_dataset, testdev=testdev, legacy=legacy), batch_size)

    def get_evaluator(
        self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False
    ) -> COCOEvaluator:
        """Return an evaluator that records the loader, the test size and the thresholds."""
        loader = call(self.get_eval_loader, batch_size, is_distributed, testdev=testdev, legacy=legacy)
        return COCOEvaluator(loader, self.test_size, self.test_conf, self.nmsthre, self.num_classes, testdev)

    def get_optimizer(self, batch_size: int) -> torch.optim.Optimizer:
        """Return SGD with the three groups that files count on: norms' weights, decayed weights and biases."""
        if (built := vars(self).get("optimizer")) is not None:
            return built
        norms, decayed, biases = ([] for _ in range(3))  # type: ignore[var-annotated]
        for name, weight in self.model.named_parameters():
            (biases if name.endswith("bias") else decayed if weight.ndim > 1 else norms).append(weight)
        groups = [
            {"params": norms},
            {"params": decayed, "weight_decay": self.weight_decay},
            {"params": biases},
        ]
        lr = self.basic_lr_per_img * batch_size
        self.optimizer = torch.optim.SGD(groups, lr, self.momentum, nesterov=self.momentum > 0)  # type: ignore[arg-type]
        return self.optimizer

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> LRScheduler:
        """Return the learning rate schedule that peaks at `lr`."""
        return LRScheduler(
            self.scheduler,
            lr,
            iters_per_epoch,
            self.max_epoch,
            warmup_epochs=self.warmup_epochs,
            warmup_lr_start=self.warmup_lr,
            no_aug_epochs=self.no_aug_epochs,
            min_lr_ratio=self.min_lr_ratio,
            **{name: getattr(self, name) for name in ("milestones", "gamma") if hasattr(self, name)},
        )

    def random_resize(self, data_loader: DataLoader, epoch: int, rank: int, is_distributed: bool) -> Size:
        """Draw the next (height, width) of multiscale training."""
        middle, reach = self.input_size[0] // MAX_STRIDE, self.multiscale_range
        least, greatest = getattr(self, "random_size", None) or (middle - reach, middle + reach)
        return size_in_strides(random.randint(least, greatest), self.input_size)


OUR_METHODS = tuple(
    name
    for name, _ in inspect.getmembers(experiment.Exp, inspect.isfunction)
    if not (name.startswith("_") or name == "update" or hasattr(Exp, name))
)
"""What our experiments can override and YOLOX's lack, such as `get_loss`. A file may define these too."""

inherited: ContextVar[Callable[[str], Callable[..., Any]]] = ContextVar("inherited")
"""While one of those runs, it gives ours by name, for the file's `super()`."""


def _inherited_method(name: str) -> Callable[..., Any]:
    def method(self: Exp, *arguments: Any, **named: Any) -> Any:
        if (ours := inherited.get(None)) is None:
            raise SettingError(f"{name} is one of detector's methods, which YOLOX's own cannot call.")
        return ours(name)(*arguments, **named)

    return method


for _name in OUR_METHODS:
    setattr(Exp, _name, _inherited_method(_name))


def call(hook: Callable[..., Any], *arguments: Any, **optional: Any) -> Any:
    """Call a hook with only those of `optional` that it takes, since each YOLOX release added arguments."""
    taken = inspect.signature(hook).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return hook(*arguments, **{name: value for name, value in optional.items() if takes_any or name in taken})


def _either(exp: Exp, name: str, old_name: str) -> Any:
    """A range, under its present name or under 2021's."""
    value, old = getattr(exp, name), getattr(exp, old_name)
    if value == getattr(Exp, name) and old is not getattr(Exp, old_name) and isinstance(old, tuple | list):
        return old
    return value


class S(Exp):
    exp_name = "yolox_s"
    depth, width = ARCHITECTURES["s"][:2]


class M(Exp):
    exp_name = "yolox_m"
    depth, width = ARCHITECTURES["m"][:2]


class L(Exp):
    exp_name = "yolox_l"


class X(Exp):
    exp_name = "yolox_x"
    depth, width = ARCHITECTURES["x"][:2]


class Tiny(Exp):
    exp_name = "yolox_tiny"
    depth, width = ARCHITECTURES["tiny"][:2]
    input_size = test_size = (416, 416)
    random_size, mosaic_scale, enable_mixup = (10, 20), (0.5, 1.5), False


class Nano(Tiny):
    exp_name = "yolox_nano"
    depth, width = ARCHITECTURES["nano"][:2]
    mosaic_prob = 0.5

    def get_model(self) -> YOLOX:
        if "model" not in vars(self):
            neck = YOLOPAFPN(self.depth, self.width, depthwise=True, act=self.act)
            self.model = YOLOX(neck, YOLOXHead(self.num_classes, self.width, act=self.act, depthwise=True))
        return super().get_model()


class V3(Exp):
    """YOLOX with YOLOv3's Darknet-53."""

    exp_name = "yolov3"

    def get_model(self) -> YOLOX:
        if "model" not in vars(self):
            head = YOLOXHead(self.num_classes, self.width, in_channels=(128, 256, 512), act="lrelu")
            self.model = YOLOX(YOLOFPN(), head)
        return super().get_model()


PRESETS = {preset.exp_name: preset for preset in (S, M, L, X, Tiny, Nano, V3)}


def get_exp(exp_file: str | None = None, exp_name: str | None = None) -> Exp:
    """Return the experiment in a file, or else the preset of that name."""
    return get_exp_by_name(exp_name) if exp_file is None else get_exp_by_file(exp_file)


def get_exp_by_name(exp_name: str | None) -> Exp:
    """Return the preset of this name, such as "yolox-s"."""
    if (preset := PRESETS.get(str(exp_name).replace("-", "_"))) is None:
        raise SettingError(f"get_exp knows no {exp_name!r}, only {', '.join(PRESETS)}.")
    return preset()


def get_exp_by_file(exp_file: str) -> Exp:
    """Return the experiment in a file that was written for YOLOX."""
    path = Path(exp_file)
    with blaming(path):
        found = vars(run_file(path)).get("Exp")
        if not isinstance(found, type):
            raise SettingError("YOLOX's experiment files must call their class `Exp`.")
        if not issubclass(found, Exp):  # One of ours gives raw outputs, which would pass for boxes.
            raise SettingError(
                "it is not written for YOLOX, so its model does not decode. Load the model with detector.load."
            )
        return found()
