"""YOLOX-S's published COCO recipe: detector train -f exps/coco/yolox_s.py -d 8 -b 64"""

from detector.exp import S


class Exp(S):
    recipe = "yolox"
