"""One optimiser step that either happens whole or leaves no trace, decided without asking the host."""

from typing import Any

import torch
from torch import Tensor, nn

from detector import distributed
from detector.errors import CheckpointError, some_of
from detector.optim.ema import ModelEMA

_OBJECTIVE = "objective"


class Updater:
    """Call `begin`, then `backward` for each part of a batch, then `finish`.

    A step whose loss, gradients or BatchNorm statistics are not finite on any rank changes nothing on any.
    Parameters that `objective` has beyond the model's join the optimiser, without weight decay.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        ema: ModelEMA[Any] | None = None,
        *,
        scale_loss: bool = False,
        max_grad_norm: float = 0.0,
        objective: nn.Module | None = None,
    ) -> None:
        self.optimizer, self.ema, self.max_grad_norm = optimizer, ema, max_grad_norm
        names = {parameter: name for name, parameter in model.named_parameters()}
        whole = nn.ModuleDict({"model": model, _OBJECTIVE: objective or model})
        known = {*names, *(p for group in optimizer.param_groups for p in group["params"])}
        if own := {p: name for name, p in whole.named_parameters() if p.requires_grad and p not in known}:
            optimizer.add_param_group({"params": [*own], "weight_decay": 0.0})
            names |= own
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._names = [names.get(parameter, str(n)) for n, parameter in enumerate(self._parameters)]
        device = self._parameters[0].device
        self.scaler = torch.amp.GradScaler(device.type, enabled=scale_loss)
        norms = [module for module in whole.modules() if module.training and hasattr(module, "running_mean")]
        learning = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._statistics = _Snapshot([buffer for buffer in learning if buffer.is_floating_point()], device)
        self._counters = _Snapshot([buffer for buffer in learning if buffer.dtype == torch.long], device)
        self.skipped = torch.zeros((), dtype=torch.long, device=device)
        self.rescaled = torch.zeros_like(self.skipped)
        """How many of the `skipped` steps only showed that fp16's loss scale was too high, which is no fault."""
        self.streak = torch.zeros_like(self.skipped)
        """How many steps were skipped for a fault since the last one that was applied."""
        _start_momentum_at_zero(optimizer)

    def begin(self) -> None:
        """Clear the gradients, and remember what a skipped step must restore."""
        self.optimizer.zero_grad()
        self._statistics.take()
        self._counters.take()

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this loss."""
        self.scaler.scale(loss).backward()

    @torch.no_grad()
    def finish(self, loss: Tensor, lr: Tensor) -> Tensor:
        """Apply the step at an `lr_tensor`, given a loss that all ranks share. Return if it was applied."""
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        # Averaged at every step, so that any rank's weights can be evaluated or saved at any time.
        statistics = distributed.average(self._statistics.now())
        accepted = (loss + norm + statistics.sum()).isfinite()

        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self.max_grad_norm, norm)
        self._step(accepted, lr)
        self._statistics.keep_if(accepted, statistics)
        self._counters.keep_if(accepted, self._counters.now())
        if self.ema is not None:
            self.ema.update(accepted)
        fault = ~accepted
        if self.scaler.is_enabled():
            can_shrink = self.scaler.scale(torch.ones_like(loss)) > 1
            overflow = fault & can_shrink & (loss + statistics.sum()).isfinite()
            self.rescaled += overflow
            fault = fault & ~overflow
        self.scaler.update()
        self.skipped += ~accepted
        self.streak.add_(fault).mul_(~accepted)
        return accepted

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict()["state"],
            "parameters": self._names,
            "scaler": self.scaler.state_dict(),
            "ema_updates": int(self.ema.updates) if self.ema else 0,
            "skipped": int(self.skipped),
            "rescaled": int(self.rescaled),
            "streak": int(self.streak),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Older checkpoints lack the objective's own parameters, which then start afresh.
        new = {name for name in self._names if name.startswith(f"{_OBJECTIVE}.")} - set(state["parameters"])
        if differing := sorted((set(self._names) - new) ^ set(state["parameters"])):
            raise CheckpointError(
                f"The run cannot be resumed, since other weights are trained now: {some_of(differing, 3)}. "
                "To freeze or unfreeze layers, start a new run with its weights as `ckpt`."
            )
        number = {name: position for position, name in enumerate(self._names)}
        saved = {number[state["parameters"][position]]: each for position, each in state["optimizer"].items()}
        # Learning rates and decays come from the settings, which a resumed run may change.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved})
        for parameter, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                # Fused kernels walk memory in order, so a moment must be laid out like its parameter.
                if isinstance(moment, Tensor) and moment.ndim > 1 and moment.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter).copy_(moment)
        _start_momentum_at_zero(self.optimizer)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.ema is not None:
            self.ema.updates.fill_(state["ema_updates"])
        self.skipped.fill_(state["skipped"])
        self.rescaled.fill_(state["rescaled"])
        self.streak.fill_(state["streak"])

    def _step(self, accepted: Tensor, lr: Tensor) -> None:
        groups = self.optimizer.param_groups
        # Older MPS kernels ignore the flag.
        on_device = all(group.get("fused") for group in groups) and not accepted.is_mps
        for group in groups:
            group["lr"] = (lr if on_device else lr.item()) * group.get("lr_scale", 1)
        if on_device:
            # The flag through which GradScaler has a fused optimiser skip a step.
            vars(self.optimizer).update(found_inf=(~accepted).float(), grad_scale=None)
            self.optimizer.step()
        elif accepted:  # Any other optimiser has to ask the host.
            self.optimizer.step()


def lr_tensor(lr: float, device: torch.device) -> Tensor:
    """Return a learning rate as fused optimisers read it: a double on a CPU, and a float elsewhere."""
    return torch.full((), lr, dtype=torch.float64 if device.type == "cpu" else torch.float32, device=device)


class _Snapshot:
    """Many small buffers handled as one vector, so that saving and restoring them takes a few kernels."""

    def __init__(self, buffers: list[Tensor], device: torch.device) -> None:
        self._buffers = [buffer.view(-1) for buffer in buffers or [torch.zeros(1, device=device)]]
        self._lengths = [len(buffer) for buffer in self._buffers]

    def now(self) -> Tensor:
        return torch.cat(self._buffers)

    def take(self) -> None:
        self._before = self.now()

    def keep_if(self, accepted: Tensor, values: Tensor) -> None:
        torch._foreach_copy_(self._buffers, values.where(accepted, self._before).split(self._lengths))


def _start_momentum_at_zero(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if its very first step is skipped."""
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            if not group["momentum"]:
                continue
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
