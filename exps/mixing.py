"""Two datasets in one model, with AP for each: detector train -f exps/mixing.py -c pretrained"""

from detector.exp import Nano


class Exp(Nano):
    sources = ("datasets/bccd", "datasets/aquarium")
    source_weights = (1, 2)  # Shares of the steps. Left out, they follow the sizes of the sets.
    buckets = "aspect"
    max_epoch = 20
