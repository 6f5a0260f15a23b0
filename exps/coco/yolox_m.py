"""YOLOX-M's published COCO recipe: detector train -f exps/coco/yolox_m.py -d 8 -b 64"""

from detector.exp import M


class Exp(M):
    recipe = "yolox"
