"""The published models. A preset fixes the architecture and its base size; the recipe derives the rest."""

from detector.exp.experiment import Exp
from detector.models import ARCHITECTURES


class Nano(Exp):
    depth, width, depthwise = ARCHITECTURES["nano"][:3]
    input_size = (416, 416)


class Tiny(Exp):
    depth, width = ARCHITECTURES["tiny"][:2]
    input_size = (416, 416)


class S(Exp):
    depth, width = ARCHITECTURES["s"][:2]


class M(Exp):
    depth, width = ARCHITECTURES["m"][:2]


class L(Exp):
    depth, width = ARCHITECTURES["l"][:2]


class X(Exp):
    depth, width = ARCHITECTURES["x"][:2]


class Darknet53(Exp):
    backbone = "darknet53"


PRESETS = {preset.__name__.lower(): preset for preset in (Nano, Tiny, S, M, L, X, Darknet53)}
