"""As in 0.2 and 0.3: a depthwise model, and VOC read through a loader built by hand."""

import os

import torch
from yolox.data import get_yolox_datadir

from tiny_base import TinyExp


class Exp(TinyExp):
    def get_model(self, sublinear=False):
        from yolox.models import YOLOPAFPN, YOLOX, YOLOXHead

        def set_norms(module):
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eps, module.momentum = 1e-3, 0.03

        if "model" not in self.__dict__:
            options = {"in_channels": [256, 512, 1024], "act": self.act, "depthwise": True}
            neck = YOLOPAFPN(self.depth, self.width, **options)
            self.model = YOLOX(neck, YOLOXHead(self.num_classes, self.width, **options))
        self.model.apply(set_norms)
        self.model.head.initialize_biases(0.02)
        return self.model

    def voc(self, image_sets, size, preproc, **options):
        from yolox.data import VOCDetection

        return VOCDetection(
            os.path.join(get_yolox_datadir(), "VOCdevkit"), image_sets, size, preproc, **options
        )

    def get_data_loader(self, batch_size, is_distributed, no_aug=False, cache_img=False):
        import yolox.data as data
        from yolox.utils import get_local_rank, wait_for_the_master

        with wait_for_the_master(get_local_rank()):
            years = [("2007", "trainval"), ("2012", "trainval")]
            photos = self.voc(years, self.input_size, data.TrainTransform(50), cache=cache_img)
        self.dataset = data.MosaicDetection(
            photos,
            self.input_size,
            not no_aug,
            data.TrainTransform(120, 0.25, self.hsv_prob),
            mosaic_scale=self.mosaic_scale,
            mixup_scale=(0.9, 1.1),
            mosaic_prob=0.75,
        )
        batches = data.YoloBatchSampler(data.InfiniteSampler(len(self.dataset)), batch_size, False)
        return data.DataLoader(
            self.dataset, batch_sampler=batches, worker_init_fn=data.worker_init_reset_seed
        )

    def get_eval_loader(self, batch_size, is_distributed, testdev=False, legacy=False):
        from yolox.data import ValTransform

        photos = self.voc([("2007", "test")], self.test_size, ValTransform(legacy=legacy))
        order = torch.utils.data.SequentialSampler(photos)
        return torch.utils.data.DataLoader(photos, batch_size, sampler=order)

    def get_evaluator(self, batch_size, is_distributed, testdev=False, legacy=False):
        from yolox.evaluators import VOCEvaluator

        loader = self.get_eval_loader(batch_size, is_distributed, testdev, legacy)
        return VOCEvaluator(loader, self.test_size, self.test_conf, self.nmsthre, self.num_classes)
