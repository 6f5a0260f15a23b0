"""`make demo`: nano, from scratch, on drawn shapes."""

from detector.exp import Nano


class Exp(Nano):
    data_dir = "datasets/shapes"
    input_size = (128, 128)
    batch_size = 16
    max_epoch = 8
    print_interval = 50
    seed = 0
