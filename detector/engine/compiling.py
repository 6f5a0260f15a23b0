"""`compile=true`: compiling the block that a network repeats, before the first step and with a progress bar."""

import copy
from typing import NamedTuple

import torch
from loguru import logger
from torch import nn

from detector import distributed
from detector.devices import autocast
from detector.engine.state import RunState
from detector.exp.network import uses_channels_last
from detector.models.blocks import ConvUnit
from detector.models.fused_norm import norm_silu
from detector.progress import progress

# On a CPU the kernels save time on each value of a map. These costs are counted in that saving, so that they
# hold for slow and fast CPUs alike.
_COST_OF_A_CALL, _COST_OF_COMPILING = 5e4, 1e11


class _Map(NamedTuple):
    """What a BatchNorm is given in a step."""

    norm: nn.BatchNorm2d
    shape: torch.Size
    dtype: torch.dtype


def compile_units(state: RunState) -> None:
    """Have the model's units train with compiled kernels, and compile those. Its weights stay as they are."""
    if not (_units(state.model) and uses_channels_last(state.exp, state.device)):
        logger.warning(
            "compile=true has no effect here. It needs our own layers with act=silu, channels-last, and no sync_bn."
        )
        return
    maps = _maps(state)
    if state.device.type == "cpu" and not _pays_on_a_cpu(state, maps):
        logger.warning(
            "On a CPU, compiling takes a minute or more, which a run this small is unlikely to win back. "
            "It is faster with compile=false."
        )
    logger.info("Compiling the network's kernels. Later runs find them in torch's cache.")
    distinct = {(each.shape, each.dtype): each for each in maps}.values()
    with progress("Compiling", len(distinct)) as advance:
        for norm, shape, dtype in distinct:
            blank = torch.zeros(shape, dtype=dtype, device=state.device, requires_grad=True)
            norm_silu(blank, norm).sum().backward()
            advance(1)
    for unit in _units(state.model):
        unit.compiled = norm_silu


def _units(model: nn.Module) -> list[ConvUnit]:
    """Return the units that the kernels fit. A frozen one has no statistics to take."""
    return [
        unit
        for unit in model.modules()
        if isinstance(unit, ConvUnit)
        and (type(unit.bn), type(unit.act)) == (nn.BatchNorm2d, nn.SiLU)
        and unit.bn.training
    ]


def _maps(state: RunState) -> list[_Map]:
    """Find out by running a copy of the model on blank images."""
    exp, model, maps = state.exp, copy.deepcopy(state.model), []
    for unit in _units(model):
        unit.bn.register_forward_hook(
            lambda norm, _, output: maps.append(_Map(norm, output.shape, output.dtype))
        )
    at_once = exp.batch_size // (exp.accumulate * distributed.world_size())
    with torch.no_grad(), autocast(state.device, exp.precision):
        model(torch.zeros(at_once, *exp.input_size, 3, device=state.device).permute(0, 3, 1, 2))
    return maps


def _pays_on_a_cpu(state: RunState, maps: list[_Map]) -> bool:
    saved = sum(each.shape.numel() / state.exp.num_threads - _COST_OF_A_CALL for each in maps)
    passes = (state.schedule.total_steps - state.schedule.step) * state.exp.accumulate
    return passes * saved > _COST_OF_COMPILING
