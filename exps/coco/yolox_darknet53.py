"""YOLOX-Darknet53's published COCO recipe: detector train -f exps/coco/yolox_darknet53.py -d 8 -b 64"""

from detector.exp import Darknet53


class Exp(Darknet53):
    recipe = "yolox"
