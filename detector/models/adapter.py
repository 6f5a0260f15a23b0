"""YOLOX with a frozen vision transformer beside its backbone, and the layers that join the two."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, pixel_shuffle
from torch.utils.flop_counter import FlopCounterMode

from detector.errors import SettingError
from detector.images import MIN_SIDE, Size
from detector.models.base import DetectionModel
from detector.models.blocks import ConvUnit, eval_mode
from detector.models.foundation import Foundation, FrozenTransformer
from detector.models.necks import LEVELS, YOLOFPN, YOLOPAFPN, Neck
from detector.models.yolox import YOLOX

_CHANNELS = 256
_DROPOUT = 0.3
"""The share of the tokens' channels that an image loses in training. A few photos are soon learnt by heart."""
_CLASS_GAIN = 1 / 3
"""The class logits sum over a thousand channels with no norm after them, so they must move more slowly."""


class FoundationYOLOX(YOLOX):
    """A YOLOX whose neck and class scores are also told what a foundation sees. It starts out as that YOLOX."""

    roles = YOLOX.roles._replace(classes=(*YOLOX.roles.classes, "adapter.classes"), adapter=("adapter",))
    backbone: Neck

    def __init__(self, model: DetectionModel, foundation: Foundation) -> None:
        if type(model) is not YOLOX or type(model.backbone) not in (YOLOPAFPN, YOLOFPN):
            raise SettingError(
                "foundation needs detector's own YOLOX with its own neck, around any backbone, but get_model builds "
                "another network. Leave foundation out, or start from a preset."
            )
        super().__init__(model.backbone, model.head, model.pixels)
        self.transformer = FrozenTransformer(foundation, self.pixels)
        self.foundation = foundation
        neck = self.backbone
        outputs = dict(zip(neck.strides, neck.out_channels, strict=True))
        self.adapter = Adapter(self.transformer.out_channels, neck.in_widths, outputs, self.num_classes)

    def forward(self, images: Tensor) -> Any:
        features, scores = self.adapter(self.transformer(images))
        maps = self.adapter.before_neck(self.backbone.backbone(images), features)
        maps = self.adapter.after_neck(self.backbone.merge(*maps), features)
        raw = self.head(maps)
        levels = [_resized(scores, level).to(raw.dtype) for level in maps]
        raw = raw + pad(torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2), (5, 0))
        return self._with_shapes(raw, maps)

    def fused(self) -> Self:
        model = super().fused()
        model.adapter.fuse()
        return model

    @torch.no_grad()
    def describe_cost(self, size: Size) -> str:
        """Say what the foundation adds to a file, and to the work for one image of this size."""
        blank = next(self.parameters()).new_zeros(1, 3, MIN_SIDE, MIN_SIDE)
        with eval_mode(self), FlopCounterMode(display=False) as counter:
            super().forward(blank)
        own = counter.get_total_flops() * size[0] * size[1] / MIN_SIDE**2
        frozen = sum(weight.numel() for weight in self.transformer.vit.buffers())
        return (
            f"The foundation adds {frozen:,} frozen parameters, {4 * frozen / 1e6:,.0f} MB, to best_ckpt.pth and to "
            f"exports. At {size[0]}x{size[1]} it adds {self.transformer.flops(size) / 1e9:,.1f} GFLOPs an image to "
            f"the network's own {own / 1e9:,.1f}, in training and in inference."
        )


class Adapter(nn.Module):
    """Map a transformer's tokens to features for the neck, and to class logits at the same stride."""

    def __init__(
        self, width: int, inputs: Mapping[int, int], outputs: Mapping[int, int], num_classes: int
    ) -> None:
        super().__init__()
        # Much of a token is the same all over a dataset, and would only shift the trained features.
        self.norm: nn.Module = nn.BatchNorm2d(width, affine=False)
        self.dropout = nn.Dropout2d(_DROPOUT)
        self.classes = _zero_conv(width, num_classes)
        self.reduce = ConvUnit(width, _CHANNELS, 1, act="silu")
        self.mix = nn.Sequential(
            ConvUnit(_CHANNELS, _CHANNELS // 2, 3, act="silu"),
            ConvUnit(_CHANNELS // 2, _CHANNELS, 3, act="silu"),
        )
        self.before_neck, self.after_neck = Injection(inputs), Injection(outputs)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.dropout(self.norm(tokens))
        features = self.reduce(tokens)
        return features + self.mix(features), _CLASS_GAIN * self.classes(tokens)

    def fuse(self) -> None:
        """Fold the tokens' running statistics into the convolutions that read them, for inference."""
        norm, self.norm = self.norm, nn.Identity()
        if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
            for conv in (self.classes, self.reduce.conv):
                conv.weight *= (variance + norm.eps).rsqrt()[:, None, None]
                bias = 0 if conv.bias is None else conv.bias
                conv.bias = nn.Parameter(bias - conv.weight.flatten(1) @ mean, requires_grad=False)


class Injection(nn.Module):
    """Add features on the tokens' grid to maps of these widths, by stride, through convolutions that start at zero."""

    def __init__(self, widths: Mapping[int, int]) -> None:
        super().__init__()
        # In a fine map, each quarter of a token gets features of its own.
        for stride, width in widths.items():
            self.add_module(LEVELS[stride], _zero_conv(_CHANNELS, 4 * width if stride < 16 else width))

    def forward(self, maps: Sequence[Tensor], features: Tensor) -> tuple[Tensor, ...]:
        results = []
        for each, conv in zip(maps, self.children(), strict=True):
            added = conv(features)
            added = added if added.shape[1] == each.shape[1] else pixel_shuffle(added, 2)
            results.append(each + _resized(added, each))
        return tuple(results)


def _resized(features: Tensor, like: Tensor) -> Tensor:
    """Autocast would widen the result to fp32 on CUDA."""
    return interpolate(features, like.shape[2:], mode="bilinear").to(features.dtype)


def _zero_conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 1, bias=False)
    nn.init.zeros_(conv.weight)
    return conv
