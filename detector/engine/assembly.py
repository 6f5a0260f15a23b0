"""From an experiment and its data to a run's state and batches. Nothing is written."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint.weights import knows_classes
from detector.data import RankGroups
from detector.data.seeding import shared_seed
from detector.datasets import Dataset, Index, summarize
from detector.engine.batch_size import fit_batch_size
from detector.engine.data import TrainLoader
from detector.engine.model import (
    build_network,
    fit_to_machine,
    has_backbone,
    prepare_to_train,
    warn_about_frozen,
)
from detector.engine.resume import Start, check_same_run
from detector.engine.schedule import Schedule
from detector.engine.sources import check_num_classes, join_classes
from detector.engine.state import RunState
from detector.engine.takeover import epochs_done, take_over
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.exp.parse import is_set
from detector.exp.recipes import FEWEST_AT_ONCE, DataStats, apply_recipe
from detector.models.yolox import OWN_BACKBONES


def assemble(
    exp: Exp, device: torch.device, sources: dict[str, Dataset], start: Start
) -> tuple[RunState, TrainLoader]:
    """Fills in the settings that `exp` leaves unset."""
    resumed, weights = start.resumed, start.weights
    classes = join_classes(sources)
    distributed.on_main(lambda: check_num_classes(exp, classes))
    indexes = {name: dataset.splits["train"].with_classes(classes) for name, dataset in sources.items()}
    data = {
        f"{name}/{split}": dataset.splits[split].fingerprint()
        for name, dataset in sources.items()
        for split in ("train", "val")
    }

    exp.num_classes = len(classes)
    yolox_epochs = distributed.on_main(lambda: epochs_done(start, exp))
    if yolox_epochs is not None and not is_set(exp, "recipe"):
        exp.recipe = "yolox"
    images = _derive_settings(exp, device, indexes, classes, start)
    changed = distributed.on_main(lambda: check_same_run(exp, resumed, classes, data) if resumed else [])
    for name, dataset in sources.items():
        logger.info(f"{name}: " + "\n".join(summarize(dataset, exp.input_size)))

    torch.manual_seed(exp.seed)
    model = build_network(exp, device, resumed or weights)
    fresh = distributed.main_first(lambda: prepare_to_train(model, exp, weights, classes))
    if resumed is None:
        warn_about_frozen(model, fresh)

    saved = resumed.training["timeline"] if resumed and resumed.training else {}
    timeline = Schedule(exp, saved.get("steps_per_epoch") or math.ceil(images / exp.batch_size))
    state = RunState(exp, model, timeline, classes=classes, sources=sources, data=data)
    if resumed is not None:
        state.restore(resumed, changed)
    elif yolox_epochs is not None:
        take_over(state, start, yolox_epochs)
    return state, TrainLoader(exp, indexes, device)


def _derive_settings(
    exp: Exp, device: torch.device, indexes: dict[str, Index], classes: Sequence[str], start: Start
) -> int:
    """Returns the number of training images."""
    exp.seed = shared_seed() if exp.seed is None else exp.seed
    fit_to_machine(exp, device)
    if exp.pretrained_backbone is None:
        loaded = has_backbone(start.resumed or start.weights, exp)
        exp.pretrained_backbone = exp.backbone not in OWN_BACKBONES and not loaded
    pretrained = has_backbone(start.weights, exp) or exp.pretrained_backbone
    situation = DataStats.of(indexes.values(), exp.input_size, distributed.world_size(), pretrained)
    if start.weights is not None and knows_classes(start.weights, classes):
        situation = replace(situation, known_classes=True)
    if exp.auto_batch and exp.batch_size is None:
        exp.batch_size = fit_batch_size(exp, situation, device)
    apply_recipe(exp, situation)
    check_settings(exp, distributed.world_size())
    at_once = exp.batch_size // (exp.accumulate * (1 if exp.sync_bn else distributed.world_size()))
    if at_once < min(FEWEST_AT_ONCE, exp.batch_size):
        logger.warning(f"BatchNorm sees only {at_once} images at a time, which can harm accuracy. Raise -b.")
    if exp.rank_groups:  # Refuses too few ranks.
        RankGroups(dict.fromkeys(indexes, 1))
    return situation.images
