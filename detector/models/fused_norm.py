"""Training-mode BatchNorm and SiLU as two compiled kernels, which all layers of one width share at every size.

The gradient is written out, since what `torch.compile` derives from `batch_norm` is slower than eager on a CPU.
The kernels take maps as (the rows of all images, groups of pixels, a group's channels side by side).
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

_VECTOR = 32
"""The bf16 values in a CPU's widest vector. A loop over fewer is several times slower, so narrow pixels are grouped."""
_TYPICAL = 419, 53
"""The rows and groups that kernels are tuned for. They are primes, since equal sizes are traced as one."""
_COMPILED: dict[Hashable, Callable[..., Any]] = {}


def norm_silu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Return `silu(norm(x))` for a channels-last map, and update the running statistics."""
    return _NormSiLU.apply(x, norm.weight, norm.bias, norm)


class _NormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        rows, weight = _as_rows(x), weight.detach()
        statistics = norm.running_mean, norm.running_var, norm.num_batches_tracked
        y, *saved = _run(
            _forward, rows, weight, bias.detach(), *statistics, momentum=norm.momentum, eps=norm.eps
        )
        ctx.save_for_backward(rows, weight, *saved)
        return _as_map(y, x)

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        of_x, of_weight, of_bias = _run(_backward, *ctx.saved_tensors, _as_rows(of_y))
        return _as_map(of_x, of_y), of_weight, of_bias, None


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, and for the gradient SiLU's slope, the mean and the inverse standard deviation."""
    channels = len(weight)
    count = x.numel() // channels
    # One pass gives both moments. Taking them about a value of the map keeps a large mean from swamping the variance.
    origin = x[0, 0].float()
    shifted, groups = x - origin, x.shape[0] * x.shape[1]
    offsets, squares = (_sum(each, channels) / groups for each in (shifted, shifted.square()))
    means = origin.view(-1, channels) + offsets
    mean = means.mean(0)
    variance = (squares - offsets.square() + (means - mean).square()).mean(0).clamp(min=0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * count / (count - 1), momentum)
    batches.add_(1)

    inverse_std = (variance + eps).rsqrt()
    scale, shift = _spread(x, weight * inverse_std, bias - mean * weight * inverse_std)
    z = x * scale + shift
    gate = z.sigmoid()
    return (z * gate).to(x.dtype), (gate * (1 + z * (1 - gate))).to(x.dtype), mean, inverse_std


def _backward(
    x: Tensor, weight: Tensor, slope: Tensor, mean: Tensor, inverse_std: Tensor, of_y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input, the weight and the bias."""
    channels = len(weight)
    count = x.numel() // channels
    of_z = of_y.float() * slope
    origin, sums = x[0, 0].float(), _sum(of_z, channels)
    moments = _sum(of_z * (x - origin), channels) + sums * (origin.view(-1, channels) - mean)
    of_weight, of_bias = moments.sum(0) * inverse_std, sums.sum(0)
    scale = weight * inverse_std
    tilt = scale * inverse_std * of_weight / count
    scale, tilt, shift = _spread(x, scale, tilt, mean * tilt - scale * of_bias / count)
    return (of_z * scale - x * tilt + shift).to(x.dtype), of_weight, of_bias


def _sum(x: Tensor, channels: int) -> Tensor:
    """Return the sums over all groups, as (pixels, channels). Row by row, so that memory is read in order."""
    return x.sum(1).sum(0).view(-1, channels)


def _spread(x: Tensor, *of_channels: Tensor) -> tuple[Tensor, ...]:
    """Repeat these for each pixel of a group. Joining them also makes the compiler work them out only once."""
    pixels = int(x.shape[2]) // len(of_channels[0])
    return torch.cat([each for each in of_channels for _ in range(pixels)]).chunk(len(of_channels))


def _as_rows(x: Tensor) -> Tensor:
    images, channels, height, width = x.shape
    pixels = math.gcd(_VECTOR // math.gcd(_VECTOR, channels), width)
    return x.detach().permute(0, 2, 3, 1).contiguous().view(images * height, width // pixels, -1)


def _as_map(rows: Tensor, like: Tensor) -> Tensor:
    images, channels, height, width = like.shape
    return rows.view(images, height, width, channels).permute(0, 3, 1, 2)


def _run(kernel: Callable[..., Any], *tensors: Tensor, **constants: float) -> Any:
    """Call a kernel, which is compiled once for each width and dtype. Its first two tensors are a map and the weight.

    That key stands in for the guards of `torch.compile`, which take longer to check than a small map does to compute.
    """
    rows, weight = tensors[:2]
    machine = rows.device, torch.get_num_threads()
    key = kernel, rows.shape[2], len(weight), rows.dtype, machine, *constants.values()
    if key not in _COMPILED:
        examples = [each.new_empty(*_TYPICAL, each.shape[2]) if each.ndim == 3 else each for each in tensors]
        graph = make_fx(lambda *inputs: kernel(*inputs, **constants), tracing_mode="symbolic")(*examples)
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        _COMPILED[key] = torch._inductor.compile(graph, inputs)
    return _COMPILED[key](*tensors)
