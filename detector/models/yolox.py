"""The whole network."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from detector.images import MAX_STRIDE
from detector.models.architectures import STRIDES, Architecture
from detector.models.backbones import backbone_strides
from detector.models.base import DetectionModel, Roles
from detector.models.blocks import Activation
from detector.models.grid import Grid, activate, with_decoded_boxes
from detector.models.head import YOLOXHead
from detector.models.necks import YOLOFPN, YOLOPAFPN, Neck
from detector.models.timm_backbone import TimmBackbone
from detector.pixels import PixelFormat


class YOLOX(DetectionModel):
    """YOLOX's network. `backbone` is, as in YOLOX, the neck with the backbone proper inside it."""

    roles = Roles(
        backbone=("backbone.backbone",),
        classes=("head.cls_preds",),
        outputs=("head.cls_preds", "head.reg_preds", "head.obj_preds", "shapes.preds"),
        branch=("shapes",),
    )

    def __init__(self, backbone: nn.Module, head: YOLOXHead, pixels: PixelFormat | None = None) -> None:
        super().__init__()
        self.backbone, self.head, self.pixels = backbone, head, pixels or PixelFormat()

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        """How many classes the head scores."""
        return self.head.num_classes

    @property
    def strides(self) -> tuple[int, ...]:  # type: ignore[override]
        """The stride of each of the head's levels."""
        return self.head.strides

    @property
    def has_stock_levels(self) -> bool:
        """Whether the head reads the levels of one of our necks, at that neck's strides."""
        return isinstance(self.backbone, Neck) and self.backbone.strides == self.strides

    @property
    def size_step(self) -> int:
        """Our necks upsample from stride 32, whichever levels they give."""
        return MAX_STRIDE if self.has_stock_levels else super().size_step

    def forward(self, images: Tensor) -> Any:
        """Give (batch, anchors, 5 + classes): the undecoded box, then objectness and class logits."""
        maps = self.backbone(images)
        return self._with_shapes(self.head(maps), maps)

    def _with_shapes(self, raw: Tensor, maps: Sequence[Tensor]) -> Any:
        return raw if self.branch is None else (raw, *self.branch(maps))

    def decode(self, raw: Tensor, grid: Grid) -> Tensor:
        return with_decoded_boxes(activate(raw.float()), grid.anchors)

    def initialize(self, box_side: float, class_prior: float) -> None:
        if box_side:
            self.head.initialize_boxes(box_side)
        if class_prior:
            self.head.initialize_classes(class_prior)


def build_model(
    architecture: Architecture,
    num_classes: int = 80,
    act: Activation = "silu",
    pretrained_backbone: bool = False,
    strides: Sequence[int] = STRIDES,
) -> YOLOX:
    """Build a fresh network, such as `build_model(ARCHITECTURES["s"])`. Only timm's can be pretrained."""
    depth, width, depthwise, backbone = architecture
    neck: Neck
    pixels = PixelFormat()
    if backbone == "darknet53":
        neck, act = YOLOFPN(strides), "lrelu"
    elif backbone == "cspdarknet":
        neck = YOLOPAFPN(depth, width, depthwise=depthwise, act=act, strides=strides)
    else:
        features = TimmBackbone(backbone, pretrained_backbone, backbone_strides(strides))
        neck = YOLOPAFPN(depth, width, depthwise=depthwise, act=act, backbone=features, strides=strides)
        pixels = features.pixels
    head = YOLOXHead(num_classes, neck.out_channels, width, strides=strides, depthwise=depthwise, act=act)
    return YOLOX(neck, head, pixels)
