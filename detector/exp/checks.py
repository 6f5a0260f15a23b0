"""The settings that cannot go together."""

import multiprocessing
from pathlib import PurePosixPath, PureWindowsPath

from detector.errors import SettingError
from detector.exp import recipes
from detector.exp.experiment import Exp
from detector.exp.settings import (
    normalize,
)
from detector.images import MAX_STRIDE
from detector.models.architectures import OWN_BACKBONES


def check_settings(exp: Exp, world_size: int = 1) -> None:
    """Refuse settings that are wrong alone or together. Those still unset are passed over."""
    normalize(exp)
    name, parts = exp.exp_name or "run", world_size * exp.accumulate
    tallest = MAX_STRIDE * recipes.random_size(exp)[1]
    conflicts = [
        (
            PureWindowsPath(name).anchor
            or ".." in PureWindowsPath(name).parts
            or not PurePosixPath(name).parts,
            f"exp_name is {name!r}, but must name a folder inside output_dir. Set output_dir to write elsewhere.",
        ),
        (
            (exp.no_aug_epochs or 0) > exp.max_epoch,
            f"no_aug_epochs ({exp.no_aug_epochs}) is more than max_epoch ({exp.max_epoch}). Lower it.",
        ),
        (
            tallest > max(4096, 4 * exp.input_size[0]),
            f"random_size and multiscale_range count strides of 32, so images would be {tallest:,} pixels high.",
        ),
        (
            (exp.batch_size or parts) % parts,
            f"batch_size ({exp.batch_size}) is shared among {world_size} ranks × {exp.accumulate} accumulated "
            f"parts, so it must be a multiple of {parts}.",
        ),
        (
            exp.scheduler == "multistep" and not exp.milestones,
            "scheduler=multistep needs milestones, in epochs.",
        ),
        (
            exp.pretrained_backbone and exp.backbone in OWN_BACKBONES,
            "pretrained_backbone is for timm's models. Give `pretrained` as `ckpt` instead.",
        ),
        (
            0 < (exp.test_tile or 0) < MAX_STRIDE,
            f"test_tile is {exp.test_tile}, but must be at least {MAX_STRIDE} pixels, or 0 for no tiles.",
        ),
        (
            exp.class_loss_weights not in (None, (1,))
            and exp.num_classes not in (None, len(exp.class_loss_weights)),
            f"class_loss_weights needs a value for each of the {exp.num_classes} classes, or just 1 for all alike.",
        ),
        (exp.sources and exp.data_dir, "Give data_dir or sources, not both."),
        (
            exp.sources and exp.extra_data,
            "extra_data joins folders with data_dir. Add them to sources instead.",
        ),
        (
            len({exp.data_dir, *exp.extra_data}) <= len(exp.extra_data),
            "A folder stands twice in data_dir and extra_data. Give each once.",
        ),
        (
            exp.sources and (exp.train_ann or exp.val_ann or exp.train_images or exp.val_images),
            "The *_ann and *_images settings apply to data_dir, not to sources.",
        ),
        (
            exp.source_weights and len(exp.source_weights) != len(exp.sources),
            f"There are {len(exp.source_weights)} source_weights for {len(exp.sources)} sources.",
        ),
        (
            exp.rank_groups and exp.buckets == "aspect",
            "Rank groups train at one size on all ranks, so they cannot be combined with buckets=aspect.",
        ),
        (exp.rank_groups and len(exp.sources) < 2, "rank_groups needs two sources or more."),
        (exp.bucket_sizes and exp.buckets != "aspect", "bucket_sizes needs buckets=aspect."),
        (
            exp.worker_start_method not in (None, *multiprocessing.get_all_start_methods()),
            f"This system cannot start workers by {exp.worker_start_method}. Use worker_start_method=spawn.",
        ),
    ]
    for found, message in conflicts:
        if found:
            raise SettingError(message)
