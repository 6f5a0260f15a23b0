"""As in 2021 and the trackers: everything by hand, paths spelled out, normalised RGB."""

import os

import torch
from yolox.data import get_yolox_datadir

from tiny_base import TinyExp

NORMAL = {"rgb_means": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Exp(TinyExp):
    def __init__(self):
        super().__init__()
        self.exp_name = os.path.basename(__file__)[:-3]
        self.train_ann, self.val_ann = "crowd.json", "val_half.json"
        self.scale = (0.7, 1.3)
        self.tilt = 8.0

    def get_data_loader(self, batch_size, is_distributed, no_aug=False):
        from yolox import data

        frames = data.MOTDataset(
            os.path.join(get_yolox_datadir(), "mixed"), self.train_ann, "", self.input_size
        )
        self.dataset = data.MosaicDetection(
            frames,
            img_size=self.input_size,
            mosaic=not no_aug,
            preproc=data.TrainTransform(max_labels=900, **NORMAL),
            degrees=self.tilt,
            translate=self.translate / 2,
            scale=self.scale,
            perspective=self.perspective,
            enable_mixup=False,
        )
        order = data.InfiniteSampler(len(self.dataset), seed=self.seed or 0)
        batches = data.YoloBatchSampler(
            sampler=order, batch_size=batch_size, drop_last=False, input_dimension=self.input_size
        )
        return data.DataLoader(self.dataset, batch_sampler=batches, num_workers=self.data_num_workers)

    def get_eval_loader(self, batch_size, is_distributed, testdev=False):
        from yolox.data import MOTDataset, ValTransform

        frames = MOTDataset(
            json_file=self.val_ann, name="train", img_size=self.test_size, preproc=ValTransform(**NORMAL)
        )
        return torch.utils.data.DataLoader(frames, batch_size, pin_memory=True)

    def get_evaluator(self, batch_size, is_distributed, testdev=False):
        from yolox.evaluators import COCOEvaluator

        loader = self.get_eval_loader(batch_size, is_distributed, testdev=testdev)
        return COCOEvaluator(loader, self.test_size, 0.0001, 0.7, self.num_classes, testdev)
