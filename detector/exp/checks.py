"""Settings that are each fine alone, but not together. Those still unset are passed over."""

import multiprocessing
from pathlib import PurePosixPath, PureWindowsPath

from detector.errors import SettingError
from detector.evaluation.scores import check_bootstrap
from detector.exp.parse import normalize
from detector.exp.settings import Settings
from detector.models.yolox import OWN_BACKBONES


def check_settings(exp: Settings, world_size: int = 1) -> None:
    normalize(exp)
    check_bootstrap(exp.bootstrap)
    name = exp.exp_name or "run"
    parts = world_size * exp.accumulate
    explicit_paths = exp.train_ann or exp.val_ann or exp.train_images or exp.val_images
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
            "pretrained_backbone is for timm's models. Use -c pretrained.",
        ),
        (exp.sources and exp.data_dir, "Give data_dir or sources, not both."),
        (
            exp.sources and explicit_paths,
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
