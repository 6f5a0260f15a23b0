"""What `recipe="auto"` learns from the data itself: the settings that follow from it, and why, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.datasets.analysis.scale import choose_scale
from detector.datasets.analysis.symmetry import Evidence, measure_symmetry
from detector.datasets.images.depth import Depths
from detector.datasets.index import Index
from detector.images import Size
from detector.standalone import PixelRange
from detector.text import as_typed, printable

_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Finding:
    """One fact about the data, and the settings that it calls for, if any."""

    fact: str
    settings: dict[str, Any]
    declined_by: str = ""
    """What to type to do without them."""

    def __str__(self) -> str:
        chosen = " ".join(f"{name}={as_typed(value)}" for name, value in self.settings.items())
        return printable(
            f"{self.fact} So {chosen}; decline with {self.declined_by}." if chosen else self.fact
        )


def depth_finding(depths: Depths, earlier: PixelRange = "each") -> Finding:
    """Say how images of more than 8 bits are scaled, for a run whose starting weights have the `earlier` range."""
    chosen, fact = depths.choose(earlier), "Depth: the samples run from {:g} to {:g}".format(*depths.span)
    if chosen == "each":
        fact += ", and one scaling would leave many images blank, so each gets its own."
    elif earlier == "each":
        fact += ", and all images share one scaling."
    else:
        fits = "fits" if chosen == earlier else "does not fit"
        fact += f", which the starting weights' range of {as_typed(earlier)} {fits}."
    return Finding(
        fact, {"pixel_range": chosen}, "pixel_range=" + ("BLACK,WHITE" if chosen == "each" else "each")
    )


def scale_finding(indexes: Sequence[Index], input_size: Size) -> Finding:
    """Say whether the objects are too small at `input_size`, and at which size to test instead."""
    size = "{} × {}".format(*input_size)
    if (scale := choose_scale(indexes, input_size)) is None:
        return Finding(f"Scale: {size} suits the objects, or the images allow no more.", {})
    fact = (
        f"Scale: the small objects are only {scale.small_box:.2g} pixels at {size}. Training on crops shows them "
        f"{scale.zoom:.1f} times as large at the same cost; inference takes about {scale.cost:.1f} times as long."
    )
    settings = {"train_on_crops": True, "test_size": scale.test_size}
    return Finding(fact, settings | ({"test_tile": scale.tile} if scale.tile else {}), "train_on_crops=false")


def symmetry_findings(indexes: Sequence[Index]) -> Iterator[Finding]:
    """Say which flips, turns and colour shifts suit the data. Without clear evidence, the defaults stand."""
    symmetry = measure_symmetry(indexes)

    def finding(topic: str, evidence: Evidence, name: str, value: float, applies: bool) -> Finding:
        fact = f"{topic}: {_verdict(evidence)}."
        return Finding(fact, {name: value} if applies else {}, f"{name}={0 if value else 0.5}")

    flip, vflip, rot90 = symmetry.flip, symmetry.vflip, symmetry.rot90
    task = indexes[0].task
    if task.can_mirror:
        yield finding("Left and right", flip, "flip_prob", 0.0, flip.harmful)
        yield finding("Up and down", vflip, "vflip_prob", 0.5, vflip.harmless)
    else:
        yield Finding(
            "Flips: nothing says which keypoints trade places in a mirror.", {"flip_prob": 0.0}, "flip_idx"
        )
    # Two quarter turns are both flips at once, so either both are harmless, or the objects have a handedness.
    upside_down_is_harmless = vflip.harmless or flip.harmful
    has_no_upright = rot90.harmless and upside_down_is_harmless
    yield finding("Quarter turns", rot90, "rot90_prob", 0.75, has_no_upright)
    if has_no_upright and all(map(survives_rotation, indexes)):
        yield Finding("Rotation: the labels stay tight at any angle.", {"degrees": 180.0}, "degrees=0")
    if pair := symmetry.colour_pair:
        fact = "Colour: it tells {!r} from {!r}.".format(*pair)
        yield Finding(fact, {"hsv_strength": (0.0, 30.0, 30.0)}, "hsv_strength=5,30,30")


def survives_rotation(index: Index) -> bool:
    """Whether nearly all its labels stay tight at any angle. Among masks, an object with only a box does not."""
    tight = index.task.survive_rotation(index)[~index.crowd]
    return bool(np.count_nonzero(tight) >= _NEARLY_ALL * len(tight))


def _verdict(evidence: Evidence) -> str:
    if evidence.pair:
        return "they tell {!r} from {!r}".format(*evidence.pair)
    if evidence.at_all_angles:
        return "the labels lie at all angles"
    measured = f"({evidence.preference:.2f} ± {min(evidence.margin, 0.5):.2f}, where 0.5 is symmetric)"
    if evidence.harmful:
        return f"the objects tell them apart {measured}"
    return f"{'the objects look alike' if evidence.harmless else 'no clear evidence'} {measured}"
