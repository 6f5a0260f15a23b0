"""YOLOX-Nano's published COCO recipe: detector train -f exps/coco/yolox_nano.py -d 8 -b 64"""

from detector.exp import Nano


class Exp(Nano):
    recipe = "yolox"
