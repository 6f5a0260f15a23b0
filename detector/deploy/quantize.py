"""Choosing how each layer runs in INT8: as it is, with its channels rescaled, or not at all.

A first pass over the calibration images finds each channel's range. A second measures how far each layer's rounding
errors move the detections. One backward pass gives that for all layers at once, to first order, where trying them one
by one would take a forward pass for each. That pass holds every activation, so it sees only crops of a large image.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from loguru import logger
from torch import Tensor

from detector.deploy.layers import Call, run_watched
from detector.deploy.shapes import LEAST_SIDE, best_anchors, signatures
from detector.models import DetectionModel
from detector.models.grid import pack_decoded, split
from detector.progress import progress

_PROBES, _PROBED_SIDE = 24, 416
"""The second pass sees so many images, or squares of this side from larger ones."""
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


class Scheme(NamedTuple):
    """What a runtime's integer kernels ask for."""

    integer_outputs: bool = False
    """Whether convolutions give integers too, as ONNX Runtime's do. Otherwise the activation is fused in, in fp32."""
    symmetric: bool = False
    """Whether activations are int8 around zero, as in TensorRT. Otherwise they are uint8 with a zero point."""


@dataclass(frozen=True)
class Encoding:
    """How a tensor becomes 8 bits: it is divided by `channel_scales`, if any, and then by `step`."""

    step: float
    zero_point: int
    """The level from 0 to 255 that stands for zero."""
    channel_scales: Tensor | None

    @classmethod
    def of(cls, low: Tensor, high: Tensor, balance: float, symmetric: bool = False) -> Self:
        """Cover each channel's (images, channels) extremes. A `balance` of 1 stretches all channels to one width."""
        scales = None
        if symmetric:
            high = high.maximum(-low)
            low = -high
        if balance:
            widths = high.amax(dim=0).clamp(min=0) - low.amin(dim=0).clamp(max=0)
            scales = (widths / widths.max().clamp(min=1e-6)).clamp(min=1e-3) ** balance
            low, high = low / scales, high / scales
        least = min(float(low.amin(dim=1).quantile(1 - _QUANTILE)), 0)
        most = max(float(high.amax(dim=1).quantile(_QUANTILE)), 0)
        step = max(most - least, 1e-6) / 255
        return cls(step, 128 if symmetric else round(-least / step), scales)

    def rounded(self, x: Tensor, is_convolution: bool) -> Tensor:
        """Return what is left of `x` after the way to 8 bits and back."""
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


class _Observed:
    """What the calibration images showed of a layer."""

    def __init__(self, call: Call, images: int) -> None:
        self.weight, self.bias = call.weight, call.bias
        self.work = call.output.numel() * call.weight[0].numel()
        """Its multiplications."""
        self.group = call.first_reader
        """Layers that read one tensor share its rounding, so they are decided together."""
        # Made at once: small tensors that outlive each image's large ones would fragment the heap.
        self._inputs = torch.empty(3, images, call.input.shape[1 if call.is_convolution else -1])
        self._outputs = torch.empty(2, images, len(call.weight))

    def add(self, call: Call, image: int) -> None:
        x, y = (each.movedim(1, -1) if call.is_convolution else each for each in (call.input, call.output))
        self._inputs[:, image] = _by_channel(x, torch.amin, torch.amax, torch.mean)
        self._outputs[:, image] = _by_channel(y, torch.amin, torch.amax).clamp(min=call.floor)

    def options(self, scheme: Scheme) -> list[Quantized]:
        """Return the plain way to quantize it, and then the rescaled ones."""
        (lows, highs, means), (output_lows, output_highs) = self._inputs, self._outputs
        rounds_output = scheme.integer_outputs and self.weight.ndim == 4
        return [
            Quantized(
                Encoding.of(lows, highs, balance, scheme.symmetric),
                Encoding.of(output_lows, output_highs, 1 if balance else 0) if rounds_output else None,
                means.mean(dim=0),
            )
            for balance in (0, 0.5, 1)
        ]


class _Trial(NamedTuple):
    """One way to run a layer, with the fp32 weights and bias that have its rounding."""

    way: Quantized
    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, way: Quantized, layer: _Observed) -> Self:
        integers, steps, bias = way.round_weights(layer.weight, layer.bias)
        return cls(way, way.restore_weights(integers, steps), bias)

    def error(self, call: Call) -> Tensor:
        """Return what it adds to the layer's output."""
        y = call.run(self.way.input.rounded(call.input, call.is_convolution), self.weight, self.bias)
        if self.way.output is None:
            return y.sub_(call.output)
        y = self.way.output.rounded(y, call.is_convolution)
        return y.clamp_(min=call.floor).sub_(call.output.clamp(min=call.floor))


def plan_int8(model: DetectionModel, images: Tensor, scheme: Scheme) -> list[Layer]:
    """Decide how each layer runs, from (images, 3, height, width) uint8 BGR calibration images."""
    probes = min(_PROBES, len(images) * math.ceil(math.prod(images.shape[2:]) / _PROBED_SIDE**2))
    probed = [number * max(len(images) // probes, 1) % len(images) for number in range(probes)]
    with progress("Calibrating", len(images) + probes) as advance:
        observed: list[_Observed] = []
        centres = torch.empty(len(images), len(model.grid(images).anchors), 3)
        for number in range(len(images)):
            centres[number] = _observe(model, images, number, observed)
            advance(1)
        options = [layer.options(scheme) for layer in observed]
        trials = [
            [_Trial.of(way, layer) for way in ways] for layer, ways in zip(observed, options, strict=True)
        ]
        generator, errors, anchors = torch.Generator().manual_seed(0), torch.zeros(len(options), 3), 0.0
        for number in probed:
            crop = _crop(images[number : number + 1], centres[number], max(model.strides), generator)
            squared, detecting = _probe(model, crop, trials, generator)
            errors, anchors = errors + squared, anchors + detecting
            advance(1)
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
def _observe(model: DetectionModel, images: Tensor, number: int, observed: list[_Observed]) -> Tensor:
    """Add one of the images to what is known of each layer. Return each anchor's detection as y, x and score."""

    def add(call: Call) -> None:
        if call.number == len(observed):
            observed.append(_Observed(call, len(images)))
        observed[call.number].add(call, number)

    image = images[number : number + 1]
    decoded = model.outputs(run_watched(model, model.pixels.convert(image), add), model.grid(image))[0]
    [scores], [anchors] = best_anchors(decoded, decoded.shape[1])
    return torch.column_stack([split(decoded)[0][0, anchors, :2].flip(1), scores]).nan_to_num()


def _crop(image: Tensor, centres: Tensor, stride: int, generator: torch.Generator) -> Tensor:
    """Cut out a square on the coarsest grid, around a detection that is drawn by its score.

    Always taking the best would understate the errors, since weak detections suffer more.
    """
    side = max(_PROBED_SIDE // stride, 1) * stride
    if max(image.shape[2:]) <= side:
        return image
    [drawn] = torch.multinomial(centres[:, 2].clamp(min=1e-30), 1, generator=generator)
    top, left = (
        max(min(round((middle - side / 2) / stride) * stride, length - side), 0)
        for middle, length in zip(centres[drawn, :2].tolist(), image.shape[2:], strict=True)
    )
    return image[..., top : top + side, left : left + side]


@torch.enable_grad()
def _probe(
    model: DetectionModel, image: Tensor, trials: Sequence[Sequence[_Trial]], generator: torch.Generator
) -> tuple[Tensor, float]:
    """Estimate the squared change in the detections from each option of each layer, as (layers, options).

    The outputs are summed with random signs, so the square of that sum's change is on average the sum of their
    squared changes. Also return how many anchors detect something, counting each by its score.
    """
    calls: list[Call] = []
    raw = run_watched(model, model.pixels.convert(image).requires_grad_(), calls.append)
    grid = model.grid(image)
    decoded = model.outputs(raw, grid)
    importance, detecting = _importance(decoded[0].detach())
    results, weights = [decoded[0]], [importance]
    if model.branch is not None:
        scores, anchors = best_anchors(decoded[0], _PROBED_SHAPES)
        results.append(signatures(model.branch, decoded, anchors, decoded[0], grid))
        weights.append(_GEOMETRY_WEIGHT * scores.sqrt()[..., None].expand_as(results[-1]))
    signed = [each * (2 * torch.randint(2, each.shape, generator=generator) - 1) for each in weights]
    errors = torch.zeros(len(calls), len(trials[0]))
    live = [call for call in calls if call.output.requires_grad]
    # A box of infinite size has no gradient, and must not spoil that of the others.
    of_raw = [each.nan_to_num(0, 0, 0) for each in torch.autograd.grad(results, raw, signed)]
    gradients = torch.autograd.grad(raw, [call.output for call in live], of_raw, materialize_grads=True)
    with torch.no_grad():
        for call, gradient in zip(live, gradients, strict=True):
            for column, trial in enumerate(trials[call.number]):
                errors[call.number, column] = trial.error(call).mul_(gradient).sum() ** 2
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


def _by_channel(x: Tensor, *reductions: Callable[..., Tensor]) -> Tensor:
    """Apply each reduction to all axes but the last. Whole rows go first, which vectorises even for few channels."""
    rows = x.reshape(-1, x.shape[-2] * x.shape[-1])
    return torch.stack([reduce(reduce(rows, 0).view(-1, x.shape[-1]), 0) for reduce in reductions])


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
