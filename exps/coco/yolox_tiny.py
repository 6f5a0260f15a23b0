"""YOLOX-Tiny's published COCO recipe: detector train -f exps/coco/yolox_tiny.py -d 8 -b 64"""

from detector.exp import Tiny


class Exp(Tiny):
    recipe = "yolox"
