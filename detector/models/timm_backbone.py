"""Any timm model as a backbone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from detector.errors import SettingError, did_you_mean
from detector.extras import import_extra
from detector.models.architectures import STRIDES
from detector.pixels import PixelFormat

# How transformers are told to take any input size. Convolutional networks know neither option.
_ANY_SIZE = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


class TimmBackbone(nn.Module):
    """Gives the deepest feature map nearest to each stride, resampled if it is not at that stride.

    `pixels` is the normalisation that the model was trained with.
    """

    def __init__(self, name: str, pretrained: bool = True, strides: Sequence[int] = STRIDES) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.features = _create(name, pretrained)
        _skip_pixels_before_convolving(self.features)
        info, config = self.features.feature_info, self.features.pretrained_cfg
        deepest_first = list(enumerate(info.reduction()))[::-1]
        self._levels = [min(deepest_first, key=lambda map: max(map[1] / s, s / map[1]))[0] for s in strides]
        self._channels_come_last = getattr(self.features, "output_fmt", None) == "NHWC"
        self.out_channels = tuple(info.channels()[level] for level in self._levels)
        self.pixels = PixelFormat("rgb", tuple(config["mean"]), tuple(config["std"]))
        self._try_out(name)

    def forward(self, images: Tensor) -> list[Tensor]:
        everything, maps = self.features(images), []
        for level, stride in zip(self._levels, self.strides, strict=True):
            feature = everything[level].permute(0, 3, 1, 2) if self._channels_come_last else everything[level]
            size = images.shape[2] // stride, images.shape[3] // stride
            maps.append(feature if feature.shape[2:] == size else interpolate(feature, size, mode="bilinear"))
        return maps

    @torch.no_grad()
    def _try_out(self, name: str) -> None:
        try:
            self.eval()(torch.zeros(1, 3, 96, 160))
        except (AssertionError, RuntimeError) as error:
            raise SettingError(
                f"timm's {name} cannot take inputs of any size, as a detector needs: {error}"
            ) from error
        self.train()


def synchronize_batchnorm(model: nn.Module) -> None:
    """In place. timm's BatchNorms may hold an activation, which torch's converter would drop."""
    uses_timm = any(type(module).__module__.startswith("timm.") for module in model.modules())
    (import_module("timm.layers") if uses_timm else nn.SyncBatchNorm).convert_sync_batchnorm(model)


def _skip_pixels_before_convolving(model: nn.Module) -> None:
    """The same function. On CPUs, torch 2.14 crashes in a strided 1×1 convolution of a channels-last picture."""
    for conv in model.modules():
        if type(conv) is not nn.Conv2d:
            continue
        if conv.in_channels == 3 and conv.kernel_size == (1, 1) and conv.padding == (0, 0):
            conv.register_forward_pre_hook(partial(_subsample, conv.stride))
            conv.stride = (1, 1)


def _subsample(stride: tuple[int, ...], conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _create(name: str, pretrained: bool) -> Any:
    timm = import_extra("timm", "timm", f"The backbone {name!r}, which is not cspdarknet or darknet53,")
    if not timm.is_model(name):
        raise SettingError(f"timm has no model {name!r}.{did_you_mean(name, timm.list_models())}")
    create = partial(timm.create_model, name, pretrained=pretrained, features_only=True)
    try:
        for options in _ANY_SIZE:
            with suppress(TypeError):
                return create(**options)
        return create()
    except (RuntimeError, OSError) as error:
        raise SettingError(
            f"timm could not build {name} as a backbone: {error} To train it from scratch, without a "
            "download, set pretrained_backbone=false."
        ) from error
