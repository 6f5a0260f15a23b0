"""YOLOX-X's published COCO recipe: detector train -f exps/coco/yolox_x.py -d 8 -b 64"""

from detector.exp import X


class Exp(X):
    recipe = "yolox"
