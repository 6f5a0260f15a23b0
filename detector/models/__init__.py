"""The networks alone: no loss and no NMS. Attribute names are YOLOX's state-dict keys."""

from typing import TYPE_CHECKING

from detector.lazy import lazy_names

if TYPE_CHECKING:
    from detector.models.architectures import ARCHITECTURES, Architecture
    from detector.models.backbones import CSPDarknet, Darknet53
    from detector.models.base import DetectionModel, Roles
    from detector.models.grid import Grid, pack_decoded
    from detector.models.head import YOLOXHead
    from detector.models.necks import YOLOFPN, YOLOPAFPN
    from detector.models.yolox import YOLOX, build_model
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "ARCHITECTURES",
    "YOLOFPN",
    "YOLOPAFPN",
    "YOLOX",
    "Architecture",
    "CSPDarknet",
    "Darknet53",
    "DetectionModel",
    "Grid",
    "Roles",
    "YOLOXHead",
    "build_model",
    "pack_decoded",
]
