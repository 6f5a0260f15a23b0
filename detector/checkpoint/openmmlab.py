"""MMDetection's and MMYOLO's YOLOX checkpoints: the same network under other names, with its config as text."""

import ast
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from detector.errors import CheckpointError
from detector.models.blocks import NORM_EPS
from detector.pixels import PixelFormat


class _Ignored:
    """Is unpickled in place of an object or a function, and does nothing with what it is given."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _PlainDict:
    """Is unpickled in place of a subclass of dict, which torch would not fill."""

    def __new__(cls, *items: Any) -> Any:
        return OrderedDict(*items)


PLACEHOLDERS: list[Any] = [
    (_Ignored, "mmengine.logging.history_buffer.HistoryBuffer"),
    (_Ignored, "mmengine.logging.message_hub.MessageHub"),
    (_Ignored, "builtins.getattr"),
    (_Ignored, "numpy.ndarray"),
    (_Ignored, "numpy.core.multiarray._reconstruct"),
    (_Ignored, "numpy._core.multiarray._reconstruct"),
    (_PlainDict, "mmengine.config.config.ConfigDict"),
    (_PlainDict, "mmcv.utils.config.ConfigDict"),
]
"""For what these files pickle beside the weights, mostly the history of the log. The named code never runs."""

_MODULES = {
    r"backbone\.stem": "backbone.backbone.stem",
    **{rf"backbone\.stage{number}": f"backbone.backbone.dark{number + 1}" for number in range(1, 5)},
    # Where there are two names, MMDetection's comes first.
    r"neck\.(?:reduce_layers\.0|reduce_layers\.2)": "backbone.lateral_conv0",
    r"neck\.(?:top_down_blocks\.0|top_down_layers\.0\.0)": "backbone.C3_p4",
    r"neck\.(?:reduce_layers\.1|top_down_layers\.0\.1)": "backbone.reduce_conv1",
    r"neck\.(?:top_down_blocks|top_down_layers)\.1": "backbone.C3_p3",
    r"neck\.(?:downsamples|downsample_layers)\.0": "backbone.bu_conv2",
    r"neck\.(?:bottom_up_blocks|bottom_up_layers)\.0": "backbone.C3_n3",
    r"neck\.(?:downsamples|downsample_layers)\.1": "backbone.bu_conv1",
    r"neck\.(?:bottom_up_blocks|bottom_up_layers)\.1": "backbone.C3_n4",
    r"neck\.(?:out_convs|out_layers)\.([0-2])": r"head.stems.\1",
    r"bbox_head\.(?:head_module\.)?multi_level_(cls|reg)_convs": r"head.\1_convs",
    r"bbox_head\.(?:head_module\.)?multi_level_conv_(cls|reg|obj)": r"head.\1_preds",
}
_LAYERS = {
    "main_conv": "conv1",
    "short_conv": "conv2",
    "final_conv": "conv3",
    "blocks": "m",
    "depthwise_conv": "dconv",
    "pointwise_conv": "pconv",
}
_TORCHS_EPS = 1e-5


def is_openmmlab(content: Any) -> bool:
    """Whether this is the content of a checkpoint with their YOLOX head, or its bare state dict."""
    state = content.get("state_dict", content) if isinstance(content, Mapping) else None
    return isinstance(state, Mapping) and any(".multi_level_conv_obj." in str(key) for key in state)


def translate(weights: Mapping[str, Tensor], meta: Any, path: Path) -> dict[str, Any]:
    """Return the `model`, `classes` and `pixels` of a `Checkpoint`.

    Their hooks swap the averaged weights into `state_dict` before saving. What is then named `ema` is the raw ones.
    """
    meta = meta if isinstance(meta, Mapping) else {}
    config = _parse_config(meta.get("cfg") or meta.get("config"))
    network = config.get("model") or {}
    for act in _entries(network, "act_cfg"):
        if act.get("type") not in ("SiLU", "Swish"):
            raise CheckpointError(
                f"{path} was trained with the activation {act.get('type')}. Of MMDetection's and MMYOLO's YOLOX "
                "models, only those with SiLU can be loaded."
            )
    model = {}
    for key, tensor in weights.items():
        if key.startswith("ema_"):
            continue
        if key.endswith(".running_var"):  # BatchNorm adds its epsilon to this, so the sum is kept.
            norm = next(_entries(network.get(key.partition(".")[0]), "norm_cfg"), {"eps": NORM_EPS})
            tensor = tensor + (norm.get("eps", _TORCHS_EPS) - NORM_EPS)
        model[_our_name(key, path)] = tensor
    count = len(model.get("head.cls_preds.0.bias", ()))
    return {"model": model, "classes": _classes(meta, count), "pixels": _pixels(config) if network else None}


def _our_name(key: str, path: Path) -> str:
    for theirs, ours in _MODULES.items():
        if match := re.match(rf"{theirs}(?=\.)", key):
            return match.expand(ours) + ".".join(_LAYERS.get(n, n) for n in key[match.end() :].split("."))
    raise CheckpointError(
        f"{path} is a variant of MMDetection's or MMYOLO's YOLOX with layers that ours lacks, such as {key}. "
        "Start from a checkpoint of their plain YOLOX, or from `pretrained`."
    )


def _classes(meta: Mapping[str, Any], count: int) -> tuple[str, ...] | None:
    """Configs often leave the head at 80 classes, or the names at COCO's."""
    stated = {**meta, **(meta.get("dataset_meta") or {})}
    names = stated.get("classes") or stated.get("CLASSES") or ()
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not 0 < len(names) <= count:
        return None
    return tuple(map(str, [*names, *range(len(names), count)]))


def _pixels(config: Mapping[str, Any]) -> PixelFormat:
    """The model's preprocessor converts the pixels or, before MMDetection 3, a step of the pipeline."""
    steps = (step for step in _dicts(config.get("data")) if step.get("type") == "Normalize")
    step = (
        next(steps, None) or config["model"].get("data_preprocessor") or config.get("data_preprocessor") or {}
    )
    is_rgb = step.get("to_rgb", True) if step.get("type") == "Normalize" else step.get("bgr_to_rgb")
    mean, std = (
        tuple(round(value / 255, 7) for value in step[name]) if step.get(name) else None
        for name in ("mean", "std")
    )
    return PixelFormat("rgb" if is_rgb else "bgr", mean, std)


def _parse_config(text: Any) -> dict[str, Any]:
    """Read the assignments of a config, which is Python, without running it."""
    try:
        statements = ast.parse(text).body if isinstance(text, str) else []
    except (SyntaxError, ValueError):
        return {}
    return {ast.unparse(s.targets[0]): _literal(s.value) for s in statements if isinstance(s, ast.Assign)}


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):  # They write dict(a=1).
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(each) for each in node.elts]
    with suppress(ValueError):
        return ast.literal_eval(node)
    return None


def _dicts(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in a part of a config, at any depth."""
    if isinstance(config, dict):
        yield config
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _dicts(part)


def _entries(config: Any, name: str) -> Iterator[dict[str, Any]]:
    return (each[name] for each in _dicts(config) if isinstance(each.get(name), dict))
