"""Watching the convolutions and linear layers of any network as it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_FLOORS = {functional.silu: -7.0, functional.gelu: -4.0, functional.hardswish: -3.0, functional.relu: 0.0}
"""Below these, an activation gives about zero, so lower values need not be told apart."""


@dataclass
class Call:
    """One call of a layer."""

    number: int
    first_reader: int
    """The number of the first call that reads the same tensor."""
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    output: Tensor
    """After the BatchNorm that follows the layer, if one does, since exporters fold that in."""
    run: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    """Computes `output` from another input, weight and bias."""
    floor: float = -torch.inf
    """The lowest output that matters to the activation that follows."""

    @property
    def is_convolution(self) -> bool:
        """Whether channels are the second axis. A linear layer's are the last."""
        return self.weight.ndim == 4


def run_watched(model: nn.Module, pixels: Tensor, on_call: Callable[[Call], object]) -> Any:
    """Return the model's output, and show `on_call` each call in turn. Keeping none saves most of the memory."""
    with _Watcher(on_call) as watcher:
        output = model(pixels)
    watcher.hand_over()
    return output


class _Watcher(TorchFunctionMode):
    """Sees functions, not modules: our stem and many of timm's layers convolve without calling a module."""

    def __init__(self, on_call: Callable[[Call], object]) -> None:
        super().__init__()
        self._on_call, self._first_readers = on_call, WeakTensorKeyDictionary()
        self._last: Call | None = None

    def hand_over(self) -> None:
        """Report the last call, once any BatchNorm and activation have followed it."""
        if self._last is not None:
            self._on_call(self._last)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if options.get("inplace"):  # It would overwrite an output that has been recorded.
            options["inplace"] = False
        result = function(*args, **options)
        last = self._last if self._last and args and args[0] is self._last.output else None
        if function in (functional.conv2d, functional.linear) and len(args) >= 3:

            def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                return function(x, weight, bias, *args[3:], **options)

            self.hand_over()
            number, (x, weight, bias) = self._last.number + 1 if self._last else 0, args[:3]
            first_reader = self._first_readers.setdefault(x, number)
            self._last = Call(number, first_reader, input=x, weight=weight, bias=bias, output=result, run=run)
        elif last is not None and function is functional.batch_norm:
            convolve = last.run
            last.output, last.run = result, lambda *given: function(convolve(*given), *args[1:], **options)
        elif last is not None and function in _FLOORS:
            last.floor = _FLOORS[function]
        return result
