"""A network's levels, one for each stride: moving trained weights to other strides, and checking the maps."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from detector.errors import SettingError
from detector.images import Size
from detector.models.base import DetectionModel
from detector.models.blocks import eval_mode
from detector.models.head import YOLOXHead
from detector.models.necks import LEVELS, Neck
from detector.models.yolox import YOLOX

_OF_A_LEVEL = re.compile(r"(head\.\w+|shapes\.towers|shapes\.preds)\.(\d+)\.(.+)")
_NEW_LEVEL_ODDS = 0.02
"""A new level's objectness as a share of its neighbour's, so that its rough first boxes displace no good ones."""


def can_move_levels(weights: Mapping[str, Tensor], old: Sequence[int], model: DetectionModel) -> bool:
    """Whether both sides' levels are known. A custom network's need not be those that its settings state."""
    places = {match[2] for key in weights if (match := _OF_A_LEVEL.fullmatch(key))}
    return len(places) == len(old) and isinstance(model, YOLOX) and model.has_stock_levels


def move_levels(weights: Mapping[str, Tensor], old: Sequence[int], new: Sequence[int]) -> dict[str, Tensor]:
    """Return weights that were trained at `old` strides, for a network at `new` ones.

    The layers of a level are numbered by its place, so they move with it. A new level is a copy of the nearest.
    """
    sources = [min(old, key=lambda each: abs(math.log(each / stride))) for stride in new]
    moved = {}
    for key, tensor in weights.items():
        if not (match := _OF_A_LEVEL.fullmatch(key)):
            moved[key] = tensor
            continue
        layers, place, name = match.groups()
        for level, (stride, source) in enumerate(zip(new, sources, strict=True)):
            if old.index(source) == int(place):
                moved[f"{layers}.{level}.{name}"] = _rescaled(f"{layers}.{name}", tensor, source / stride)
    return moved


def layers_of(strides: Collection[int]) -> tuple[str, ...]:
    """Name the modules before the head that only a network with these strides has."""
    owners = "backbone", "adapter.before_neck", "adapter.after_neck"
    return tuple(f"{owner}.{LEVELS[stride]}" for owner in owners for stride in strides if stride in (4, 64))


def _rescaled(name: str, tensor: Tensor, zoom: float) -> Tensor:
    """Return a level's tensor for a grid that is `zoom` times as fine. Boxes are predicted in strides."""
    if zoom == 1:
        return tensor
    if name == "head.reg_preds.weight":
        return torch.cat([zoom * tensor[:2], tensor[2:]])
    if name == "head.reg_preds.bias":
        return torch.cat([zoom * (tensor[:2] - 0.5) + 0.5, tensor[2:] + math.log(zoom)])
    if name == "head.obj_preds.bias":
        return tensor + math.log(_NEW_LEVEL_ODDS)
    return tensor


@torch.no_grad()
def check_strides(model: DetectionModel, size: Size) -> None:
    """Refuse a model whose maps do not lie on its grid. It would fail obscurely, or learn boxes in wrong places."""
    images = next(model.parameters()).new_zeros(1, 3, *size)
    grid = model.grid(images)

    def strides_of(maps: Sequence[Tensor]) -> str:
        return ", ".join(f"{size[1] / each.shape[-1]:.3g}" for each in maps)

    def check_backbone(neck: Neck, backbone: nn.Module, inputs: Any, maps: Any) -> None:
        if not isinstance(maps, Sequence):  # YOLOX's give theirs by name, and the neck chooses.
            return
        halves = all(fine.shape[-1] == 2 * coarse.shape[-1] for fine, coarse in pairwise(maps))
        if len(maps) != len(neck.in_widths) or not halves:
            raise SettingError(
                f"{type(backbone).__name__} gives maps at strides {strides_of(maps)}. The neck needs "
                f"{len(neck.in_widths)}, each half as large as the one before."
            )

    def check_head(head: nn.Module, inputs: tuple[Sequence[Tensor], ...]) -> None:
        if [each.shape[-2:] for each in inputs[0]] != [level[1:] for level in grid.levels]:
            raise SettingError(
                f"The head gets maps at strides {strides_of(inputs[0])}, but its strides are {model.strides}. "
                "In get_model, give the head the strides of its maps, in their order."
            )

    with ExitStack() as hooks, eval_mode(model):
        for module in model.modules():
            if isinstance(module, Neck) and type(module).forward is Neck.forward:
                hooks.enter_context(module.backbone.register_forward_hook(partial(check_backbone, module)))
        if isinstance(head := getattr(model, "head", None), YOLOXHead):
            hooks.enter_context(head.register_forward_pre_hook(check_head))
        raw = model(images)
    try:
        model.outputs(raw, grid)
    except RuntimeError as error:
        if f"({len(grid.anchors)})" not in str(error):
            raise
        raise SettingError(
            f"{type(model).__name__}'s strides are {model.strides}, which make {len(grid.anchors)} anchors at "
            f"{size[0]}x{size[1]}, but its output has others: {error}. Set its `strides` to those of its maps."
        ) from None
