"""A checkpoint or an ONNX file as a network to run, for evaluation and prediction alike."""

from collections.abc import Callable
from pathlib import Path

import torch
from loguru import logger

from detector.checkpoint import Checkpoint, load_weights
from detector.engine.model import build_network, lay_out, read_checkpoint
from detector.errors import CheckpointError, SettingError
from detector.exp import Exp
from detector.exp.inheritance import OF_THE_DEVICE, inherit
from detector.exp.parse import is_set
from detector.inference.backends import Network, TorchNetwork
from detector.inference.onnx_backend import OnnxNetwork, can_run_on
from detector.pixels import LEGACY_PIXELS, PixelFormat

Stored = Checkpoint | OnnxNetwork


def open_stored(
    ckpt: str | Path,
    exp: Exp,
    device: torch.device,
    read: Callable[[str | Path, Exp], Checkpoint] = read_checkpoint,
) -> Stored:
    """What the file says about itself stands in for the settings that `exp` leaves unset."""
    stored: Stored
    if (suffix := Path(ckpt).suffix.lower()) == ".pt2":
        raise CheckpointError(
            f"{ckpt} is for torch.export.load. Give the checkpoint, or an ONNX export of it."
        )
    if suffix == ".onnx":
        pixels = LEGACY_PIXELS if exp.legacy else PixelFormat()
        stored = OnnxNetwork(Path(ckpt), _onnx_device(exp, device), pixels, exp.num_threads)
        _describe_from_onnx(stored, exp)
    else:
        stored = read(ckpt, exp)
        _describe_from_checkpoint(stored, exp)
    exp.test_size = exp.test_size or exp.input_size
    exp.precision = exp.precision or "fp32"
    return stored


def network_of(stored: Stored, exp: Exp, device: torch.device) -> Network:
    """`exp.num_classes` must be known by now."""
    if isinstance(stored, OnnxNetwork):
        return stored
    with torch.random.fork_rng(devices=[]):  # The initial weights that are drawn are never used.
        model = build_network(exp, device, stored)
    load_weights(model, stored)
    return TorchNetwork(lay_out(model.fused(), exp), exp.precision)


def _describe_from_checkpoint(checkpoint: Checkpoint, exp: Exp) -> None:
    unnamed = type(exp) is Exp and not any(is_set(exp, name) for name in ("width", "depth", "backbone"))
    if unnamed and not checkpoint.settings:
        raise CheckpointError(f"{checkpoint.path} does not say which model it is. Name it, as in -n yolox-s.")
    if checkpoint.custom_model and type(exp).get_model is Exp.get_model:
        raise CheckpointError(f"{checkpoint.path} is of a home-made model. Give its experiment file with -f.")
    inherit(exp, checkpoint.settings, but=OF_THE_DEVICE)


def _describe_from_onnx(network: OnnxNetwork, exp: Exp) -> None:
    """A graph has fixed much of what settings decide for a checkpoint."""
    path, description = network.path, network.description
    if exp.test_size not in (None, description.size) or exp.rect_eval:
        wish = "rect_eval=true" if exp.rect_eval else f"test_size {exp.test_size}"
        raise SettingError(f"{path} takes only the size {description.size}, which rules out {wish}.")
    if exp.precision not in (None, "fp32"):
        raise SettingError(f"{path} runs in the precision that it was written in. Leave precision unset.")
    if exp.legacy and description.pixels != LEGACY_PIXELS:
        raise SettingError(f"{path} states its pixels, which are not the legacy ones. Leave legacy unset.")
    exp.test_size = description.size
    if (built := description.thresholds) is None:
        return
    inherit(exp, {"nmsthre": built.nms, "multi_label": built.multi_label})
    if description.form == "nms":
        if (exp.nmsthre, exp.multi_label) != (built.nms, built.multi_label):
            logger.warning(
                f"{path} has NMS built in, so nmsthre stays {built.nms} and multi_label {built.multi_label}."
            )
        if exp.test_conf < built.confidence:
            logger.warning(
                f"{path} drops scores below {built.confidence}. For {exp.test_conf}, export it again."
            )


def _onnx_device(exp: Exp, device: torch.device) -> torch.device:
    if can_run_on(device):
        return device
    if exp.device is not None:
        raise SettingError(
            f"ONNX Runtime cannot use {exp.device} here. Use device=cpu, or install onnxruntime-gpu."
        )
    return torch.device("cpu")
