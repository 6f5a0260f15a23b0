"""A pretrained vision transformer: reading its files, and running it frozen."""

import copy
import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from detector.errors import SettingError, some_of
from detector.extras import import_extra
from detector.pixels import IMAGENET_MEAN, IMAGENET_STD, PixelFormat

_CONFIG, _PREPROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_EXAMPLE = "facebook/dinov2-small"


class _Family(NamedTuple):
    """What differs between the kinds of transformer."""

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    """Both serve for a folder without a preprocessor's file."""
    to_build: Mapping[str, Any] = {}
    to_call: Mapping[str, Any] = {}


_FAMILIES = {
    "dinov2": _Family(),
    "dinov2_with_registers": _Family(),
    "dinov3_vit": _Family(),
    "vit": _Family((0.5,) * 3, (0.5,) * 3, {"add_pooling_layer": False}, {"interpolate_pos_encoding": True}),
}
"""By `model_type`. Each takes any size, and ends its sequence with the patches' tokens, row by row."""


@dataclass(frozen=True)
class Foundation:
    """What a transformer's files hold, which checkpoints store as it is.

    The weights keep their published names, since transformers renames its modules from one release to another.
    """

    name: str
    """The hub's, or the last part of a folder's path."""
    config: Mapping[str, Any] = field(repr=False)
    mean: tuple[float, ...]
    std: tuple[float, ...]
    digest: str
    """The SHA-256 of the weights' file."""
    weights: Mapping[str, Tensor] | None = field(repr=False, compare=False)
    """None if a resumable checkpoint has been parted from them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # It never changes, and is large.


def read_foundation(name: str) -> Foundation:
    """Read a folder, or a model of the Hugging Face Hub. Only JSON and safetensors are read, so no code of its runs."""
    safetensors = import_extra("safetensors", "foundation", "foundation")
    folder = _folder_with(name, _CONFIG, _PREPROCESSOR)
    config = _read_json(folder / _CONFIG)
    family = _family_of(name, config)  # Before the large download.
    preprocessor = _read_json(folder / _PREPROCESSOR) if (folder / _PREPROCESSOR).exists() else {}
    file = _folder_with(name, _WEIGHTS) / _WEIGHTS
    try:
        content = file.read_bytes()
        weights = import_extra("safetensors.torch", "foundation", "foundation").load(content)
    except (OSError, safetensors.SafetensorError) as error:
        raise SettingError(f"foundation: {file} is damaged or cannot be read: {error}") from None
    return Foundation(
        name=folder.name if Path(name).is_dir() else name,
        config={
            key: value for key, value in config.items() if not key.startswith("_")
        },  # Such as its old path.
        mean=tuple(preprocessor.get("image_mean") or family.mean),
        std=tuple(preprocessor.get("image_std") or family.std),
        digest=hashlib.sha256(content).hexdigest(),
        weights=weights,
    )


class FrozenTransformer(nn.Module):
    """Map images in the `pixels` format to a (batch, `out_channels`, rows, columns) map with a token for each patch.

    A token joins the normalised outputs of the blocks at each quarter of the depth.

    The weights are buffers outside the state dict, which copies of the module share. So the optimiser, the moving
    average and the ranks' collectives never see them, and a checkpoint holds them only as its `Foundation`.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, foundation: Foundation, pixels: PixelFormat) -> None:
        super().__init__()
        self._is_bgr = pixels.channels == "bgr"
        self.vit = _build(foundation)
        for module in self.vit.modules():
            for name, parameter in [*module.named_parameters(recurse=False)]:
                delattr(module, name)
                module.register_buffer(name, parameter.detach(), persistent=False)
        config = self.vit.config
        self._taps = sorted({max(config.num_hidden_layers * quarters // 4, 1) for quarters in (1, 2, 3, 4)})
        self._patch, self._options = config.patch_size, dict(_FAMILIES[config.model_type].to_call)
        self.out_channels: int = config.hidden_size * len(self._taps)

        order = slice(None, None, -1 if self._is_bgr else 1)
        given = (pixels.mean or (0.0,) * 3)[order], (pixels.std or (1 / 255,) * 3)[order]
        mean, std, own_mean, own_std = torch.tensor([*given, foundation.mean, foundation.std])[
            ..., None, None
        ]
        self.register_buffer("scale", std / own_std, persistent=False)
        self.register_buffer("shift", (mean - own_mean) / own_std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = self._grid(images.shape[2:])
        images = interpolate(images, (rows * self._patch, columns * self._patch), mode="bilinear")
        images = (images.flip(1) if self._is_bgr else images) * self.scale + self.shift
        blocks = self.vit(images, output_hidden_states=True, **self._options).hidden_states
        width = self.out_channels // len(self._taps)
        tokens = [layer_norm(blocks[tap][:, -rows * columns :], (width,)) for tap in self._taps]
        return torch.cat(tokens, dim=2).reshape(-1, rows, columns, self.out_channels).permute(0, 3, 1, 2)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    def flops(self, size: tuple[int, int]) -> int:
        """Estimate the operations for one image: the linear layers, and attention, which is quadratic in the area."""
        config, tokens = self.vit.config, math.prod(self._grid(size))
        linear = sum(layer.weight.numel() for layer in self.vit.modules() if isinstance(layer, nn.Linear))
        return 2 * tokens * (linear + 2 * tokens * config.hidden_size * config.num_hidden_layers)

    def _grid(self, size: Sequence[int]) -> list[int]:
        """Return the whole patches that come nearest to this size. Any smaller image costs small objects much AP."""
        return [(side + self._patch // 2) // self._patch for side in size]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the weights. `to` and `half` replace a module's buffers, so they leave its copies as they are."""
        memo.update({id(weight): weight for weight in self.buffers()})
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__dict__, memo))
        return clone


def _folder_with(name: str, needed: str, *optional: str) -> Path:
    """Return the folder `name`, or the hub's cache of that model once these files are in it."""
    if not (folder := Path(name)).is_dir():
        folder = _download(name, [needed, *optional])
    if not (folder / needed).is_file():
        raise SettingError(
            f"foundation: {name} has no {needed}. Give a vision transformer as transformers' save_pretrained "
            f"writes it, with its weights in one {_WEIGHTS}, such as {_EXAMPLE}."
        )
    return folder


def _download(name: str, files: list[str]) -> Path:
    hub = import_extra("huggingface_hub", "foundation", "foundation")
    errors = import_extra("huggingface_hub.errors", "foundation", "foundation")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=files))
    except errors.HFValidationError:
        raise SettingError(f"foundation: {name} is no folder, and no hub name such as {_EXAMPLE}.") from None
    except Exception as error:  # Those of the hub's HTTP library share no other base with its own.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is not None and response.status_code in (401, 403, 404):
            raise SettingError(
                f"foundation: {name} is no folder, and the Hugging Face Hub gives no such model (HTTP "
                f"{response.status_code}). Check the name. For a gated or private model, run `hf auth login`."
            ) from None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SettingError(
            f"foundation: {name} is no folder, and could not be downloaded from the Hugging Face Hub ({cause}). "
            f"Without a network, give a folder with its {_CONFIG} and {_WEIGHTS}."
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SettingError(f"foundation: {path} is damaged or cannot be read: {error}") from None


def _family_of(name: str, config: Mapping[str, Any]) -> _Family:
    if (kind := str(config.get("model_type"))) not in _FAMILIES:
        raise SettingError(
            f"foundation: {name} has the model_type {kind}, but must be a vision transformer of one of these: "
            f"{', '.join(_FAMILIES)}. Try {_EXAMPLE}."
        )
    return _FAMILIES[kind]


def _build(foundation: Foundation) -> Any:
    assert foundation.weights is not None
    name, family = foundation.name, _family_of(foundation.name, foundation.config)
    transformers = import_extra("transformers", "foundation", "foundation")
    try:
        config_class = transformers.CONFIG_MAPPING[foundation.config["model_type"]]
        # The architecture alone. Of the keys that all models share, some name code to fetch and run.
        known = config_class().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
        config = config_class(**{key: foundation.config[key] for key in known & foundation.config.keys()})
        with _quietly(transformers.logging):
            vit, report = transformers.MODEL_MAPPING[config_class].from_pretrained(
                None,
                config=config,
                state_dict=dict(foundation.weights),
                dtype=torch.float32,
                attn_implementation="sdpa",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **family.to_build,
            )
    except MemoryError:
        raise
    except Exception as error:  # A wrong value in a config can make transformers raise anything.
        raise SettingError(
            f"foundation: transformers cannot build {name} from its {_CONFIG}: {error}"
        ) from error
    if unfilled := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise SettingError(
            f"foundation: the weights of {name} do not fit its {_CONFIG}: {some_of(unfilled, 3)}."
        )
    if config.num_channels != 3 or not isinstance(config.patch_size, int):
        raise SettingError(f"foundation: {name} must take RGB images in square patches, as {_EXAMPLE} does.")
    return vit.eval()


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    """transformers draws a bar, and lists weights that we have no use for, such as a classifier's."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
