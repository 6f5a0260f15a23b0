"""A step's forward pass: the objective under mixed precision, and spread over the ranks."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detector import distributed
from detector.devices import Precision, autocast
from detector.errors import SettingError
from detector.exp import Exp
from detector.images import MIN_SIDE
from detector.losses import Objective, YOLOXLoss
from detector.losses.yolox import ClassWeightedLoss
from detector.models import DetectionModel
from detector.models.architectures import OWN_BACKBONES
from detector.models.blocks import eval_mode
from detector.structures import Batch


class Forward(nn.Module):
    """Map a `Batch` to its loss terms. It holds the model too, in case the objective only refers to it."""

    def __init__(self, model: DetectionModel, objective: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.model, self.objective, self.precision = model, objective, precision

    def forward(self, batch: Batch | None) -> dict[str, Tensor]:
        """Return the checked terms. Without a batch, return one that merely depends on the model's weights."""
        if batch is None:
            blank = next(self.model.parameters()).new_zeros(1, 3, MIN_SIDE, MIN_SIDE)
            raw = self.model(blank)
            return {"idle": torch.stack([each.sum() for each in (raw if self.model.branch else [raw])]).sum()}
        with autocast(batch.images.device, self.precision):
            return _checked(self.objective(batch))


def across_ranks(exp: Exp, model: DetectionModel, objective: nn.Module) -> nn.Module:
    """Return the run's `Forward`, with its gradients averaged over the ranks."""
    forward = Forward(model, objective, exp.precision)
    if distributed.world_size() == 1:
        return forward
    # Custom code may use a weight in some steps or modes only, so DDP must look at each step which it has used.
    is_stock = type(objective) is Objective and type(objective.loss) in (YOLOXLoss, ClassWeightedLoss)
    is_stock = is_stock and exp.backbone in OWN_BACKBONES and not exp.has_custom_model()
    # The updater keeps the buffers equal. The switch for DDP's own broadcast of them was renamed.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    parallel = DistributedDataParallel(
        forward, gradient_as_bucket_view=True, find_unused_parameters=not is_stock, **options
    )
    if is_stock:
        # DDP then regroups its gradients after the first pass, which changes the order of the sums. With that
        # over, a resumed run's first step is computed like any other step.
        with eval_mode(model):
            parallel(None)["idle"].backward()
    return parallel


def _checked(terms: Any) -> dict[str, Tensor]:
    if isinstance(terms, Mapping) and terms:
        wrong = [name for name, term in terms.items() if not isinstance(term, Tensor) or term.ndim]
        if not wrong:
            return dict(terms)
        found = f"but {wrong[0]!r} is not one"
    else:
        found = "but gave an empty one" if isinstance(terms, Mapping) else f"not a {type(terms).__name__}"
    raise SettingError(
        f"The module from get_loss or get_objective must give a dict of scalar tensors, {found}."
    )
