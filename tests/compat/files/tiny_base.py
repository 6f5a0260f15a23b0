"""The sibling that the other files take their base from: a network small enough for tests."""

from yolox.exp import Exp


class TinyExp(Exp):
    def __init__(self):
        super().__init__()
        self.num_classes = 4
        self.depth, self.width = 0.33, 0.0625
        self.input_size = self.test_size = (64, 64)
        self.random_size = (2, 3)
        self.max_epoch, self.warmup_epochs, self.no_aug_epochs = 2, 1, 1
        self.data_num_workers = 0
        self.print_interval = 1
        self.seed = 0
