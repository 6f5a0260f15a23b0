"""`compile=true`: compiling the block that a network repeats, before the first step and with a progress bar."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from detector import distributed
from detector.devices import autocast
from detector.engine.forward import output_sum
from detector.engine.state import RunState
from detector.exp.network import uses_channels_last
from detector.models.blocks import ConvUnit
from detector.models.fused_norm import norm_silu
from detector.progress import progress

# On a CPU the kernels save time on each value of a map. These costs are counted in that saving, so that they
# hold for slow and fast CPUs alike.
_COST_OF_A_CALL, _COST_OF_COMPILING = 1.5e5, 1e11


def compile_units(state: RunState) -> None:
    """Have the model's units train with compiled kernels, and compile those. Its weights stay as they are."""
    if not (_units(state.model) and uses_channels_last(state.exp, state.device)):
        logger.warning(
            "compile=true has no effect here. It needs our own layers with act=silu, channels-last, and no sync_bn."
        )
        return
    if state.device.type == "cpu" and not _pays_on_a_cpu(state):
        logger.warning(
            "On a CPU, compiling takes a minute or more, which a run this small is unlikely to win back. "
            "It is faster with compile=false."
        )
    for unit in (units := _units(state.model)):
        unit.compiled = norm_silu
    logger.info("Compiling the network's kernels. Later runs find them in torch's cache.")
    with progress("Compiling", 2 * len(units)) as advance:

        def count(unit: nn.Module, inputs: Any, output: Tensor) -> None:
            advance(1)
            if output.requires_grad:
                output.register_hook(lambda gradient: advance(1))

        _rehearse(state, count).backward()


def _units(model: nn.Module) -> list[ConvUnit]:
    """Return the units that the kernels fit. A frozen one has no statistics to take."""
    return [
        unit
        for unit in model.modules()
        if isinstance(unit, ConvUnit)
        and (type(unit.bn), type(unit.act)) == (nn.BatchNorm2d, nn.SiLU)
        and unit.bn.training
    ]


def _pays_on_a_cpu(state: RunState) -> bool:
    values: list[int] = []
    with torch.no_grad():
        _rehearse(state, lambda unit, inputs, output: values.append(output.numel()))
    saved = sum(each / state.exp.num_threads - _COST_OF_A_CALL for each in values)
    passes = (state.schedule.total_steps - state.schedule.step) * state.exp.accumulate
    return passes * saved > _COST_OF_COMPILING


def _rehearse(state: RunState, hook: Callable[[nn.Module, Any, Tensor], None]) -> Tensor:
    """Run a copy of the model on blank images, with a forward hook on each unit. Return the sum of its output."""
    exp, model = state.exp, copy.deepcopy(state.model)
    for unit in _units(model):
        unit.register_forward_hook(hook)
    at_once = exp.batch_size // (exp.accumulate * distributed.world_size())
    images = torch.zeros(at_once, *exp.input_size, 3, device=state.device).permute(0, 3, 1, 2)
    with autocast(state.device, exp.precision):
        return output_sum(model, images)
