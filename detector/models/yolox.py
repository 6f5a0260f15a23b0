"""The whole network, and its seven published shapes."""

import copy
from typing import NamedTuple, Self

from torch import Tensor, nn

from detector.models.blocks import Activation, ConvUnit, Focus
from detector.models.grid import Grid, activate, with_decoded_boxes
from detector.models.head import YOLOXHead
from detector.models.necks import YOLOFPN, YOLOPAFPN
from detector.models.timm_backbone import TimmBackbone
from detector.pixels import PixelFormat


class YOLOX(nn.Module):
    """The whole network. `backbone` is, as in YOLOX, the neck with the backbone proper inside it.

    It gives the raw output in training and evaluation alike, and `decode` turns that into boxes and probabilities.
    """

    BACKBONE = "backbone.backbone"
    """The name of the backbone without its neck."""
    STEM = f"{BACKBONE}.stem.conv"
    """The name of CSPDarknet's first unit."""
    CLASS_LAYERS = "head.cls_preds"
    """The name of the layers that have a row for each class."""
    OUTPUT_MARK = "_preds."
    """What the names of all output layers' weights contain."""

    def __init__(self, backbone: nn.Module, head: YOLOXHead, pixels: PixelFormat | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.pixels = pixels or PixelFormat()

    @property
    def num_classes(self) -> int:
        """How many classes the head scores."""
        return self.head.num_classes

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each of the head's levels."""
        return self.head.strides

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, 3, height, width) images in the `pixels` format to (batch, anchors, 5 + classes) raw outputs."""
        return self.head(self.backbone(images))

    def decode(self, raw: Tensor, grid: Grid) -> Tensor:
        """Decode a raw output to fp32: centre x, centre y, width and height in pixels, then probabilities."""
        return with_decoded_boxes(activate(raw.float()), grid.anchors)

    def grid(self, images: Tensor) -> Grid:
        """Return the anchors that the output for these images refers to."""
        return Grid.of(images.shape[-2:], self.strides, images.device)

    def fused(self) -> Self:
        """Return a copy for inference alone, with BatchNorm folded into the convolutions."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        for unit in [module for module in model.modules() if isinstance(module, ConvUnit | Focus)]:
            unit.fuse()
        return model


OWN_BACKBONES = ("cspdarknet", "darknet53")
"""Any other name is timm's."""


class Architecture(NamedTuple):
    """The shape of a network, as the settings of the same names give it."""

    depth: float
    width: float
    depthwise: bool = False
    backbone: str = "cspdarknet"


ARCHITECTURES = {
    "nano": Architecture(0.33, 0.25, depthwise=True),
    "tiny": Architecture(0.33, 0.375),
    "s": Architecture(0.33, 0.5),
    "m": Architecture(0.67, 0.75),
    "l": Architecture(1.0, 1.0),
    "x": Architecture(1.33, 1.25),
    "darknet53": Architecture(1.0, 1.0, backbone="darknet53"),
}
"""The seven published shapes, by name."""


def build_model(
    architecture: Architecture,
    num_classes: int = 80,
    act: Activation = "silu",
    pretrained_backbone: bool = False,
) -> YOLOX:
    """Build a fresh network, such as `build_model(ARCHITECTURES["s"])`. Only timm's can be pretrained."""
    depth, width, depthwise, backbone = architecture
    neck: YOLOFPN | YOLOPAFPN
    pixels = PixelFormat()
    if backbone == "darknet53":
        neck, act = YOLOFPN(), "lrelu"
    elif backbone == "cspdarknet":
        neck = YOLOPAFPN(depth, width, depthwise=depthwise, act=act)
    else:
        features = TimmBackbone(backbone, pretrained_backbone)
        neck, pixels = (
            YOLOPAFPN(depth, width, depthwise=depthwise, act=act, backbone=features),
            features.pixels,
        )
    return YOLOX(neck, YOLOXHead(num_classes, neck.out_channels, width, depthwise=depthwise, act=act), pixels)
