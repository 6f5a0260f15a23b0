"""Distillation: nano learns from the labels, and from what a larger model says about the same images.

Train the teacher first, on the same classes: detector train -n yolox-s -c pretrained data_dir=datasets/bccd
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from detector.checkpoint import load_checkpoint, load_weights
from detector.exp import Nano
from detector.losses import Objective
from detector.models import YOLOX, Architecture, build_model
from detector.structures import Batch


class Distillation(Objective):
    """The usual loss, and a term that pulls each anchor's scores towards the teacher's."""

    def __init__(self, model: YOLOX, loss: nn.Module, teacher: YOLOX, weight: float) -> None:
        super().__init__(model, loss)
        self.teacher, self.weight = teacher.eval().requires_grad_(False), weight

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        raw = self.model(batch.images)
        with torch.no_grad():
            taught = self.teacher.decode(self.teacher(batch.images), self.teacher.grid(batch.images))
        # Columns are the box, then objectness and the classes. Anchors count as far as the teacher sees an object.
        objectness = taught[..., 4]
        gap = binary_cross_entropy_with_logits(raw[..., 4:].float(), taught[..., 4:], reduction="none").sum(2)
        distill = (objectness * gap).sum() / objectness.sum().clamp(min=1)
        return self.loss_terms(raw, batch) | {"distill": self.weight * distill}


class Exp(Nano):
    data_dir = "datasets/bccd"
    max_epoch = 30
    teacher = "runs/yolox_s/best_ckpt.pth"
    distill_weight = 1.0

    def get_objective(self, model: YOLOX) -> nn.Module:
        checkpoint = load_checkpoint(self.teacher)
        shape = Architecture(*(checkpoint.settings[name] for name in Architecture._fields))
        teacher = build_model(shape, self.num_classes, checkpoint.settings["act"])
        load_weights(teacher, checkpoint)
        return Distillation(model, self.get_loss(), teacher, self.distill_weight)
