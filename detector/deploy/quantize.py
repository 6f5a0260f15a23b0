"""Choosing how each layer runs in INT8: as it is, with its channels rescaled, or not at all.

A first pass over the calibration images finds each channel's range. A second measures how far each layer's rounding
errors move the detections. One backward pass gives that for all layers at once, to first order, where trying them one
by one would take a forward pass for each.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from loguru import logger
from torch import Tensor

from detector.deploy.layers import Call, run_watched
from detector.deploy.shapes import LEAST_SIDE, best_anchors, signatures
from detector.models import DetectionModel
from detector.models.grid import pack_decoded, split
from detector.progress import progress

_PROBED_IMAGES = 24
"""So many of the calibration images take part in the second pass."""
_ERROR_BUDGET = 0.03
"""The squared error in logits and in relative box sizes that may remain, for each anchor that detects something."""
_MOST_KEPT_IN_FP32 = 0.08
"""The share of the weights that may stay in fp32, which keeps a file under 40% of its size."""
_PROBED_SHAPES = 128
"""The shapes of so many of an image's best anchors count."""
_GEOMETRY_WEIGHT = 4
"""What an error of an object's whole size counts, beside one of a logit."""
_QUANTILE = 0.9
"""A range holds the extremes of this share of the images, so that a few odd ones cannot make it coarse."""


@dataclass(frozen=True)
class Encoding:
    """How a tensor becomes uint8: it is divided by `channel_scales`, if any, and then by `step`."""

    step: float
    zero_point: int
    channel_scales: Tensor | None

    @classmethod
    def of(cls, low: Tensor, high: Tensor, balance: float) -> Self:
        """Cover each channel's (images, channels) extremes. A `balance` of 1 stretches all channels to one width."""
        scales = None
        if balance:
            widths = high.amax(dim=0).clamp(min=0) - low.amin(dim=0).clamp(max=0)
            scales = (widths / widths.max().clamp(min=1e-6)).clamp(min=1e-3) ** balance
            low, high = low / scales, high / scales
        least = min(float(low.amin(dim=1).quantile(1 - _QUANTILE)), 0)
        most = max(float(high.amax(dim=1).quantile(_QUANTILE)), 0)
        step = max(most - least, 1e-6) / 255
        return cls(step, round(-least / step), scales)

    def rounded(self, x: Tensor, is_convolution: bool) -> Tensor:
        """Return what is left of `x` after the way to uint8 and back."""
        step = self.step if self.channel_scales is None else self.step * self.channel_scales
        if isinstance(step, Tensor) and is_convolution:
            step = step[:, None, None]
        return (x / step).round_().clamp_(-self.zero_point, 255 - self.zero_point).mul_(step)


@dataclass(frozen=True)
class Quantized:
    """How one layer runs in INT8."""

    input: Encoding
    output: Encoding | None
    """Only for a runtime whose integer kernels give integers."""
    input_means: Tensor

    def round_weights(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return int8 weights for the rescaled input, their step for each output channel, and the bias to go with them.

        The bias takes up the shift that rounding the weights gives each channel's mean.
        """
        bias = torch.zeros(len(weight)) if bias is None else bias
        scaled = weight * _for_each_weight(self.input.channel_scales, weight)
        steps = _largest_weights(scaled) / 127
        # The bias is added as an int32 in units of both steps, and must fit even where the weights are all but zero.
        steps = steps.maximum(bias.abs() / (self.input.step * 2**30)).clamp(min=1e-12)
        integers = (scaled / _for_each_row(steps, weight)).round().to(torch.int8)
        error = self.restore_weights(integers, steps) - weight
        return integers, steps, bias - (error * _for_each_weight(self.input_means, weight)).flatten(1).sum(1)

    def restore_weights(self, integers: Tensor, steps: Tensor) -> Tensor:
        """Return the fp32 weights that do to the plain input what these do to the rescaled one."""
        return (
            integers * _for_each_row(steps, integers) / _for_each_weight(self.input.channel_scales, integers)
        )


@dataclass(frozen=True)
class Layer:
    """A layer, in the order of their calls, with the way that it runs. None stands for fp32."""

    weight_shape: tuple[int, ...]
    quantized: Quantized | None


@dataclass
class _Observed:
    """What the calibration images showed of a layer. Each list has a (channels,) tensor for each image."""

    weight: Tensor
    work: int
    """Its multiplications."""
    group: int
    """The first layer that reads the same tensor. These share its rounding, so they are decided together."""
    lows: list[Tensor] = field(default_factory=list)
    highs: list[Tensor] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    output_lows: list[Tensor] = field(default_factory=list)
    output_highs: list[Tensor] = field(default_factory=list)

    def add(self, call: Call) -> None:
        x, y = (_by_channel(each, call.is_convolution) for each in (call.input, call.output))
        self.lows.append(x.amin(dim=1))
        self.highs.append(x.amax(dim=1))
        self.means.append(x.mean(dim=1))
        self.output_lows.append(y.amin(dim=1).clamp(min=call.floor))
        self.output_highs.append(y.amax(dim=1).clamp(min=call.floor))

    def options(self, integer_outputs: bool) -> list[Quantized]:
        """Return the plain way to quantize it, and then the rescaled ones."""
        inputs = torch.stack(self.lows), torch.stack(self.highs)
        outputs = torch.stack(self.output_lows), torch.stack(self.output_highs)
        rounds_output = integer_outputs and self.weight.ndim == 4
        return [
            Quantized(
                Encoding.of(*inputs, balance),
                Encoding.of(*outputs, 1 if balance else 0) if rounds_output else None,
                torch.stack(self.means).mean(dim=0),
            )
            for balance in (0, 0.5, 1)
        ]


def plan_int8(model: DetectionModel, images: Tensor, integer_outputs: bool) -> list[Layer]:
    """Decide how each layer runs, from (images, 3, height, width) uint8 BGR calibration images.

    With `integer_outputs`, convolutions give uint8 too, as ONNX Runtime's kernels must.
    """
    probed = images[:: max(len(images) // _PROBED_IMAGES, 1)][:_PROBED_IMAGES]
    with progress("Calibrating", len(images) + 4 * len(probed)) as advance:
        observed: list[_Observed] = []
        for image in images.split(1):
            _observe(model, image, observed)
            advance(1)
        options = [layer.options(integer_outputs) for layer in observed]
        generator, errors, anchors = torch.Generator().manual_seed(0), torch.zeros(len(options), 3), 0.0
        for image in probed.split(1):
            squared, detecting = _probe(model, image, options, generator)
            errors, anchors = errors + squared, anchors + detecting
            advance(4)
    errors /= max(anchors, 1e-12)
    choices = _choose(observed, errors)
    rescaled, kept_in_fp32 = sum(map(bool, choices)), choices.count(None)
    logger.info(
        f"Of {len(choices)} layers, {len(choices) - kept_in_fp32} run in INT8 ({rescaled} with rescaled channels), and "
        f"{kept_in_fp32} sensitive ones stay in fp32. Calibrated on {len(images)} images."
    )
    return [
        Layer(tuple(layer.weight.shape), None if choice is None else ways[choice])
        for layer, ways, choice in zip(observed, options, choices, strict=True)
    ]


@torch.no_grad()
def _observe(model: DetectionModel, image: Tensor, observed: list[_Observed]) -> None:
    _, calls = run_watched(model, model.pixels.convert(image))
    if not observed:
        readers: dict[int, int] = {}
        for number, call in enumerate(calls):
            work = call.output.numel() * call.weight[0].numel()
            observed.append(_Observed(call.weight, work, readers.setdefault(id(call.input), number)))
    for layer, call in zip(observed, calls, strict=True):
        layer.add(call)


@torch.enable_grad()
def _probe(
    model: DetectionModel, image: Tensor, options: Sequence[Sequence[Quantized]], generator: torch.Generator
) -> tuple[Tensor, float]:
    """Estimate the squared change in the detections from each option of each layer, as (layers, options).

    The outputs are summed with random signs, so the square of that sum's change is on average the sum of their
    squared changes. Also return how many anchors detect something, counting each by its score.
    """
    raw, calls = run_watched(model, model.pixels.convert(image).requires_grad_())
    grid = model.grid(image)
    decoded = model.outputs(raw, grid)
    importance, detecting = _importance(decoded[0].detach())
    results, weights = [decoded[0]], [importance]
    if model.branch is not None:
        scores, anchors = best_anchors(decoded[0], _PROBED_SHAPES)
        results.append(signatures(model.branch, decoded, anchors, decoded[0], grid))
        weights.append(_GEOMETRY_WEIGHT * scores.sqrt()[..., None].expand_as(results[-1]))
    signed = [each * (2 * torch.randint(2, each.shape, generator=generator) - 1) for each in weights]
    errors = torch.zeros(len(calls), len(options[0]))
    live = [number for number, call in enumerate(calls) if call.output.requires_grad]
    outputs = [calls[number].output for number in live]
    # A box of infinite size has no gradient, and must not spoil that of the others.
    of_raw = [each.nan_to_num(0, 0, 0) for each in torch.autograd.grad(results, raw, signed)]
    gradients = torch.autograd.grad(raw, outputs, of_raw, materialize_grads=True)
    with torch.no_grad():
        for number, gradient in zip(live, gradients, strict=True):
            for column, option in enumerate(options[number]):
                errors[number, column] = (gradient * _rounding_error(calls[number], option)).sum() ** 2
    return errors, detecting


def _importance(decoded: Tensor) -> tuple[Tensor, float]:
    """Weigh each decoded output by what a change in it does to a detection. The background's boxes do not count.

    Boxes change relative to their sides, and probabilities relative to themselves.
    """
    boxes, objectness, classes = split(decoded)
    score = objectness * classes.amax(dim=2, keepdim=True)
    sides = boxes[..., 2:].clamp(min=LEAST_SIDE)
    of_objectness = score.sqrt() / objectness.clamp(min=1e-12)
    of_classes = (objectness / classes.clamp(min=1e-12)).sqrt()
    return pack_decoded(_GEOMETRY_WEIGHT * score.sqrt() / sides.tile(2), of_classes, of_objectness), float(
        score.sum()
    )


def _rounding_error(call: Call, option: Quantized) -> Tensor:
    integers, steps, bias = option.round_weights(call.weight, call.bias)
    x = option.input.rounded(call.input, call.is_convolution)
    y = call.run(x, option.restore_weights(integers, steps), bias)
    if option.output is None:
        return y - call.output
    return option.output.rounded(y, call.is_convolution).clamp(min=call.floor) - call.output.clamp(
        min=call.floor
    )


def _choose(observed: Sequence[_Observed], errors: Tensor) -> list[int | None]:
    """Return each layer's option, or None for fp32. Layers keep fp32 in the order of their error for their cost."""
    groups: dict[int, list[int]] = defaultdict(list)
    for number, layer in enumerate(observed):
        groups[layer.group].append(number)
    all_weights, all_work = sum(x.weight.numel() for x in observed), sum(x.work for x in observed)
    choice: dict[int, int | None] = {}
    error, weights, cost = {}, {}, {}
    for group, members in groups.items():
        of_options = errors[members].sum(dim=0)
        best = int(of_options.argmin())
        if of_options[0] - of_options[best] < _ERROR_BUDGET / len(groups) / 2:  # Not worth a multiplication.
            best = 0
        choice[group], error[group] = best, float(of_options[best])
        weights[group] = sum(observed[number].weight.numel() for number in members) / all_weights
        cost[group] = weights[group] + sum(observed[number].work for number in members) / all_work
    remaining, kept_in_fp32 = sum(error.values()), 0.0
    for group in sorted(groups, key=lambda group: -error[group] / cost[group]):
        if remaining > _ERROR_BUDGET and kept_in_fp32 + weights[group] <= _MOST_KEPT_IN_FP32:
            choice[group] = None
            remaining, kept_in_fp32 = remaining - error[group], kept_in_fp32 + weights[group]
    return [choice[layer.group] for layer in observed]


def _largest_weights(weight: Tensor) -> Tensor:
    """Return what must fit into an int8 for each output channel: any weight, and any sum of two neighbours.

    x86 processors without VNNI add the products of two adjacent input channels in an int16, which saturates unless the
    two weights together stay within 128. The usual remedy of 7-bit weights gives away more than that needs.
    """
    largest, channels = weight.flatten(1).abs().amax(dim=1), weight.shape[1]
    if channels == 1:  # Depthwise kernels have no such pairs.
        return largest
    if channels % 2:  # Each runtime pairs them up in a way of its own.
        return 2 * largest
    return largest.maximum((weight[:, ::2] + weight[:, 1::2]).flatten(1).abs().amax(dim=1))


def _by_channel(x: Tensor, is_convolution: bool) -> Tensor:
    return x.movedim(1 if is_convolution else -1, 0).flatten(1)


def _for_each_row(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))


def _for_each_weight(values: Tensor | None, weight: Tensor) -> Tensor:
    """Spread a value for each input channel over the weights that read it, in a layer with any number of groups."""
    if values is None:
        return torch.ones(())
    by_group = values.view(-1, weight.shape[1])
    return by_group.repeat_interleave(len(weight) // len(by_group), dim=0).view(
        *weight.shape[:2], *[1] * (weight.ndim - 2)
    )
