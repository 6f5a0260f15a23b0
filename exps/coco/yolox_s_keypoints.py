"""COCO's 17 keypoints on YOLOX-S: detector train -f exps/coco/yolox_s_keypoints.py -d 8 -b 64

It reads `person_keypoints_*.json`. The recipe is that of the boxes, and has not been tuned for keypoints.
"""

from detector.exp import S


class Exp(S):
    recipe = "yolox"
    task = "keypoints"
