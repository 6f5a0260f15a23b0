"""COCO's instance masks on YOLOX-S: detector train -f exps/coco/yolox_s_masks.py -d 8 -b 64

The recipe is that of the boxes, and has not been tuned for masks.
"""

from detector.exp import S


class Exp(S):
    recipe = "yolox"
    task = "masks"
