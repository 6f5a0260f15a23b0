"""Stands in for `yolox.models`: our networks behind YOLOX's signatures."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from detector import models
from detector.compat.stock.arguments import stock_arguments
from detector.errors import SettingError
from detector.models.architectures import Architecture
from detector.models.blocks import Activation
from detector.models.grid import Grid, activate, with_decoded_boxes

_FEATURES = ("dark3", "dark4", "dark5")
_CHANNELS = (256, 512, 1024)


@stock_arguments
class CSPDarknet(models.CSPDarknet):
    """Gives its maps by name, as a custom backbone for YOLOX does."""

    def __init__(
        self,
        dep_mul: float,
        wid_mul: float,
        out_features: Sequence[str] = _FEATURES,
        depthwise: bool = False,
        act: Activation = "silu",
    ) -> None:
        super().__init__(dep_mul, wid_mul, depthwise=depthwise, act=act)
        self.out_features = tuple(out_features)
        _use_torch_defaults(self)

    def forward(self, x: Tensor) -> Any:
        maps = {}
        for name in ("stem", "dark2", *_FEATURES):
            x = maps[name] = self.get_submodule(name)(x)
        return {name: maps[name] for name in self.out_features}


@stock_arguments
class YOLOPAFPN(models.YOLOPAFPN):
    """The PAFPN neck over a CSPDarknet, whose `backbone` a file may replace."""

    def __init__(
        self,
        depth: float = 1.0,
        width: float = 1.0,
        in_features: Sequence[str] = _FEATURES,
        in_channels: Sequence[int] = _CHANNELS,
        depthwise: bool = False,
        act: Activation = "silu",
    ) -> None:
        if tuple(in_channels) != _CHANNELS:
            raise SettingError(f"YOLOPAFPN's in_channels must be {list(_CHANNELS)}, not {in_channels}.")
        backbone = CSPDarknet(depth, width, depthwise=depthwise, act=act)
        super().__init__(depth, width, depthwise=depthwise, act=act, backbone=backbone)
        self.in_features, self.in_channels = in_features, in_channels
        self.upsample = nn.Upsample(scale_factor=2)  # For a subclass's own `forward`.
        self.built_as = Architecture(depth, width, depthwise)._asdict() | {"act": act}
        _use_torch_defaults(self)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.backbone(images)
        return self.merge(*[maps[name] for name in self.in_features])


@stock_arguments
class YOLOFPN(models.YOLOFPN):
    """YOLOv3's neck over Darknet-53."""

    def __init__(self, depth: int = 53, in_features: Sequence[str] = _FEATURES) -> None:
        if depth != 53 or tuple(in_features) != _FEATURES:
            raise SettingError(f"YOLOFPN takes only depth=53 and in_features={list(_FEATURES)}.")
        super().__init__()
        self.built_as = {"backbone": "darknet53"}
        _use_torch_defaults(self)


@stock_arguments
class YOLOXHead(models.YOLOXHead):
    """The decoupled head. `in_channels` are scaled by `width`.

    In evaluation mode it gives probabilities, as YOLOX's does, and with `decode_in_inference` boxes in pixels.
    """

    decode_in_inference = True
    gives_raw = False
    """Whether it is in our engine, which takes raw outputs in both modes."""
    hw: Sequence[Sequence[int]] = ()
    """Each level's rows and columns in the latest input."""

    def __init__(
        self,
        num_classes: int,
        width: float = 1.0,
        strides: Sequence[int] = (8, 16, 32),
        in_channels: Sequence[int] = _CHANNELS,
        act: Activation = "silu",
        depthwise: bool = False,
    ) -> None:
        channels = [int(each * width) for each in in_channels]
        super().__init__(num_classes, channels, width, strides=strides, depthwise=depthwise, act=act)
        _use_torch_defaults(self)

    def forward(self, features: Sequence[Tensor], labels: Any = None, imgs: Any = None) -> Tensor:
        if self.gives_raw:
            return super().forward(features)
        if self.training:
            raise SettingError(
                "The model is in training mode. For inference, call model.eval() first. To train it, pass "
                "detector.compat.load_experiment(file) to detector.train: the stand-in computes no loss."
            )
        self.hw = [feature.shape[-2:] for feature in features]
        outputs = activate(super().forward(features))
        return self.decode_outputs(outputs) if self.decode_in_inference else outputs

    def decode_outputs(self, outputs: Tensor, dtype: object = None) -> Tensor:
        """Decode the boxes of an undecoded (batch, anchors, 5 + classes) output for the latest input's size."""
        if not self.hw:
            raise SettingError("decode_outputs needs the input's size. Run the model on one input first.")
        anchors = [
            Grid.of((rows * stride, columns * stride), [stride], outputs.device).anchors
            for (rows, columns), stride in zip(self.hw, self.strides, strict=True)
        ]
        return with_decoded_boxes(outputs.float(), torch.cat(anchors)).to(outputs.dtype)


@stock_arguments
class YOLOX(models.YOLOX):
    """A backbone and a head; by default those of YOLOX-L."""

    def __init__(self, backbone: nn.Module | None = None, head: models.YOLOXHead | None = None) -> None:
        super().__init__(
            YOLOPAFPN() if backbone is None else backbone, YOLOXHead(80) if head is None else head
        )

    def forward(self, images: Tensor, targets: Any = None) -> Tensor:
        return super().forward(images)

    def fused(self) -> Self:
        """Return a copy for our own inference, which decodes the raw output itself."""
        model = super().fused()
        if isinstance(model.head, YOLOXHead):
            model.head.gives_raw = True
        return model


def _use_torch_defaults(module: nn.Module) -> None:
    """In YOLOX it is `get_model` that sets these, and a file that leaves that out was trained without."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.eps, norm.momentum = 1e-5, 0.1
