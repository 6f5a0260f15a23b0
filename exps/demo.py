"""`make demo`: a narrow YOLOX, from scratch, on drawn shapes."""

from detector.exp import Tiny


class Exp(Tiny):
    data_dir = "datasets/shapes"
    width = 0.125
    input_size = (96, 96)
    batch_size = 16
    max_epoch = 8
    time_budget = 4  # Minutes: a slow machine trains for fewer epochs.
    mosaic_prob = 0.25
    print_interval = 50
    seed = 0
