"""The published models. A preset fixes the architecture and its base size; the recipe derives the rest."""

from detector.exp.experiment import Exp
from detector.models import ARCHITECTURES


class Nano(Exp):
    """YOLOX-Nano: 0.91 M parameters, with depthwise convolutions, at 416 pixels."""

    depth, width, depthwise = ARCHITECTURES["nano"][:3]
    input_size = (416, 416)


class Tiny(Exp):
    """YOLOX-Tiny: 5.06 M parameters, at 416 pixels."""

    depth, width = ARCHITECTURES["tiny"][:2]
    input_size = (416, 416)


class S(Exp):
    """YOLOX-s: 8.97 M parameters, at 640 pixels."""

    depth, width = ARCHITECTURES["s"][:2]


class M(Exp):
    """YOLOX-m: 25.3 M parameters, at 640 pixels."""

    depth, width = ARCHITECTURES["m"][:2]


class L(Exp):
    """YOLOX-l: 54.2 M parameters, at 640 pixels."""

    depth, width = ARCHITECTURES["l"][:2]


class X(Exp):
    """YOLOX-x: 99.1 M parameters, at 640 pixels."""

    depth, width = ARCHITECTURES["x"][:2]


class Darknet53(Exp):
    """YOLOv3's backbone and neck under YOLOX's head: 63.7 M parameters, at 640 pixels."""

    backbone = "darknet53"


PRESETS = {preset.__name__.lower(): preset for preset in (Nano, Tiny, S, M, L, X, Darknet53)}
