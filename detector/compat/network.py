"""The model that a file's `get_model` builds, and whether settings alone could build it."""

from typing import Any

import torch
from torch import nn

from detector import models
from detector.compat.file import YoloxFile, additions
from detector.compat.stock import models as stock
from detector.errors import SettingError, some_of
from detector.exp.settings import Settings
from detector.models.architectures import OWN_BACKBONES, Architecture

_STAND_INS = stock.CSPDarknet, stock.YOLOFPN, stock.YOLOPAFPN, stock.YOLOX, stock.YOLOXHead
# In YOLOX the head also assigns, scores and decodes.
_LOSS_METHODS = {"forward", "get_losses", "get_assignments", "get_l1_target", "get_output_and_grid"}
_LOSS_METHODS |= {"get_geometry_constraint", "get_in_boxes_info", "simota_matching", "dynamic_k_matching"}
_LOSS_METHODS |= {"decode_outputs"}
_LOSS_PARTS = ("use_l1", "l1_loss", "bcewithlog_loss", "iou_loss", "decode_in_inference")


def model_of(file: YoloxFile) -> models.YOLOX:
    """Build a fresh model with the file's `get_model`, which gives raw outputs. Call it while the file is running.

    Raises SettingError if the model decodes or computes its loss in a way of its own.
    """
    file.forget("model")
    model = file.exp.get_model()
    if not isinstance(model, models.YOLOX) or not isinstance(model.head, models.YOLOXHead):
        found = model.head if isinstance(model, models.YOLOX) else model
        raise SettingError(
            f"get_model must give a YOLOX with a YOLOXHead, not a {type(found).__name__}. Its backbone may be anything."
        )
    for part, kind in ((model, stock.YOLOX), (model.head, stock.YOLOXHead)):
        if own := [name for name in additions(part, kind) if name in _LOSS_METHODS]:
            raise SettingError(
                f"{type(part).__name__} overrides {some_of(own)}, which cannot run here, since our network "
                "neither decodes nor scores. Move it into a get_loss of this experiment: see docs/extending.md."
            )
    if own := [name for name in _LOSS_PARTS if _is_set(model.head, name)]:
        file.warn(
            f"the head's {some_of(own)} is not applied: the loss and the decoding are outside our head."
        )
    if isinstance(model.head, stock.YOLOXHead):
        model.head.gives_raw = True
    return model


def settings_of_model(model: models.YOLOX) -> dict[str, Any]:
    """Return the settings that the model's stock parts were built with."""
    return {"num_classes": model.head.num_classes, **getattr(model.backbone, "built_as", {})}


def follows_from(settings: Settings, model: models.YOLOX) -> bool:
    """Return whether the settings alone build the same network, so that a checkpoint needs no file."""
    if settings.backbone not in OWN_BACKBONES:
        return False
    architecture = Architecture(settings.depth, settings.width, settings.depthwise, settings.backbone)
    with torch.device("meta"):
        ours = models.build_model(architecture, model.head.num_classes, settings.act)
    return _outline(model) == _outline(ours)


def _is_set(head: nn.Module, name: str) -> bool:
    return hasattr(head, name) and getattr(head, name) is not getattr(stock.YOLOXHead, name, None)


def _outline(model: nn.Module) -> list[object]:
    """All that decides what a network computes, but for the values of its weights."""
    return [
        (
            name,
            type(part).__base__ if type(part) in _STAND_INS else type(part),
            part.extra_repr(),
            [getattr(part, option, None) for option in ("strides", "residual")],
            [*dict(part.named_parameters(recurse=False)), *dict(part.named_buffers(recurse=False))],
            bool(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)),
        )
        for name, part in model.named_modules()
        if name != "backbone.upsample"
    ]
