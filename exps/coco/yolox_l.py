"""YOLOX-L's published COCO recipe: detector train -f exps/coco/yolox_l.py -d 8 -b 64"""

from detector.exp import L


class Exp(L):
    recipe = "yolox"
