"""The shape of a network, and the seven published ones."""

from typing import NamedTuple

STRIDES = (8, 16, 32)
"""Those of the published networks."""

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
