"""YOLOX with a frozen vision transformer beside its backbone, and the layers that join the two."""

from collections.abc import Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad
from torch.utils.flop_counter import FlopCounterMode

from detector.errors import SettingError
from detector.images import MIN_SIDE, Size
from detector.models.base import DetectionModel
from detector.models.blocks import eval_mode
from detector.models.foundation import Foundation, FrozenTransformer
from detector.models.necks import YOLOFPN, YOLOPAFPN
from detector.models.yolox import YOLOX

ADAPTER = "adapter"
"""The module that holds all the weights that a foundation adds to a state dict."""


class FoundationYOLOX(YOLOX):
    """A YOLOX whose neck and class scores are also told what a foundation sees. It starts out as that YOLOX."""

    backbone: YOLOPAFPN | YOLOFPN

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
        self.adapter = Adapter(
            self.transformer.out_channels, neck.backbone.out_channels, neck.out_channels, self.num_classes
        )

    def forward(self, images: Tensor) -> Tensor:
        adapter = self.adapter
        tokens = adapter(self.transformer(images))
        maps = _with_tokens(self.backbone.backbone(images), adapter.before_neck, tokens)
        maps = _with_tokens(self.backbone.merge(*maps), adapter.after_neck, tokens)
        scores = adapter.classes(tokens)
        scores = torch.cat([_resized(scores, level).flatten(2) for level in maps], dim=2).transpose(1, 2)
        return self.head(maps) + pad(scores, (5, 0))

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
    """Standardises the tokens, and holds the 1×1 convolutions that read them, which all start at zero."""

    def __init__(self, width: int, inputs: Sequence[int], outputs: Sequence[int], num_classes: int) -> None:
        super().__init__()
        # Much of a token is the same all over a dataset, and the more so the less that is like a photo.
        self.norm: nn.Module = nn.BatchNorm2d(width, affine=False)
        self.dropout = nn.Dropout2d(0.1)
        self.before_neck = nn.ModuleList(_zero_conv(width, channels) for channels in inputs)
        self.after_neck = nn.ModuleList(_zero_conv(width, channels) for channels in outputs)
        self.classes = _zero_conv(width, num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.norm(tokens))

    def fuse(self) -> None:
        """Fold BatchNorm's running statistics into the convolutions that follow it, for inference."""
        norm, self.norm = self.norm, nn.Identity()
        if not isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            return
        mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                conv.weight *= (variance + norm.eps).rsqrt()[:, None, None]
                conv.bias = nn.Parameter(-conv.weight.flatten(1) @ mean, requires_grad=False)


def _zero_conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 1, bias=False)
    nn.init.zeros_(conv.weight)
    return conv


def _with_tokens(maps: Sequence[Tensor], convs: nn.ModuleList, tokens: Tensor) -> list[Tensor]:
    """Add the tokens to the maps at strides 8, 16 and 32. Each convolution runs where it has the fewest pixels."""
    (fine, middle, coarse), (to_fine, to_middle, to_coarse) = maps, convs
    return [
        fine + _resized(to_fine(tokens), fine),
        middle + to_middle(tokens),
        coarse + to_coarse(avg_pool2d(tokens, 2)),
    ]


def _resized(x: Tensor, like: Tensor) -> Tensor:
    # Autocast would widen the result to fp32 on CUDA.
    return interpolate(x, like.shape[2:], mode="bilinear").to(like.dtype)
