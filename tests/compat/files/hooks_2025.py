"""As in 2025: the data set hooks, and an optimiser, a schedule, sizes and a frozen part of its own."""

import random

import torch
from yolox.data import COCODataset, ValTransform
from yolox.utils import LRScheduler, freeze_module

from tiny_base import TinyExp


class Exp(TinyExp):
    def __init__(self):
        super().__init__()
        self.scheduler = "stairs"
        self.drop = 0.5
        self.widths = [128, 160, 192]

    def get_dataset(self, cache, cache_type="ram"):
        return COCODataset(self.data_dir, "instances_train.json", "train", cache=cache, cache_type=cache_type)

    def get_eval_dataset(self, **kwargs):
        preproc = ValTransform(legacy=kwargs["legacy"])
        return COCODataset(self.data_dir, "instances_val.json", "val", self.test_size, preproc)

    def get_model(self):
        model = super().get_model()
        freeze_module(model.backbone.backbone, "stem")
        return model

    def get_optimizer(self, batch_size):
        if "optimizer" not in self.__dict__:
            self.optimizer = torch.optim.Adam(self.model.parameters(), self.basic_lr_per_img * batch_size)
        return self.optimizer

    def get_lr_scheduler(self, lr, iters_per_epoch):
        return LRScheduler("multistep", lr, iters_per_epoch, self.max_epoch, milestones=[1], gamma=self.drop)

    def random_resize(self, data_loader, epoch, rank, is_distributed):
        size = torch.LongTensor([96 if epoch else 64, random.choice(self.widths)]).cuda()
        return data_loader.change_input_dim(multiple=tuple(size.tolist()), random_range=None)
