"""A script in the idiom of YOLOX's demo: python demo.py WEIGHTS COCO_FOLDER IMAGES OUTPUT.npz"""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from yolox.data.data_augment import ValTransform, preproc
from yolox.data.datasets import COCO_CLASSES
from yolox.exp import get_exp
from yolox.utils import demo_postprocess, fuse_model, multiclass_nms, postprocess, vis

weights, coco, count, output = sys.argv[1:]
exp = get_exp(None, "yolox-nano")
exp.test_conf, exp.nmsthre = 0.25, 0.45
model = exp.get_model()
model.eval()
model.load_state_dict(torch.load(weights, map_location="cpu")["model"])
model = fuse_model(model)

found = {}
for path in sorted(Path(coco, "val2017").iterdir())[: int(count)]:
    photo = cv2.imread(str(path))
    ratio = min(exp.test_size[0] / photo.shape[0], exp.test_size[1] / photo.shape[1])
    pixels, _ = ValTransform(legacy=False)(photo, None, exp.test_size)
    for agnostic in (True, False):
        with torch.no_grad():
            outputs = model(torch.from_numpy(pixels).unsqueeze(0).float())
        [rows] = postprocess(outputs, exp.num_classes, exp.test_conf, exp.nmsthre, class_agnostic=agnostic)
        if rows is not None:
            rows[:, :4] /= ratio
            vis(photo.copy(), rows[:, :4], rows[:, 4] * rows[:, 5], rows[:, 6], 0.35, COCO_CLASSES)
            found[f"postprocess/{agnostic}/{path.stem}"] = rows.numpy()

    # As the scripts for exported models do it.
    pixels, ratio = preproc(photo, exp.test_size)
    model.head.decode_in_inference = False
    with torch.no_grad():
        undecoded = model(torch.from_numpy(pixels[None])).numpy()
    model.head.decode_in_inference = True
    [decoded] = demo_postprocess(undecoded, exp.test_size)
    centres, halves = decoded[:, :2], decoded[:, 2:4] / 2
    corners, scores = (
        np.hstack([centres - halves, centres + halves]) / ratio,
        decoded[:, 4:5] * decoded[:, 5:],
    )
    for agnostic in (True, False):
        rows = multiclass_nms(corners, scores, nms_thr=0.45, score_thr=0.25, class_agnostic=agnostic)
        if rows is not None:
            found[f"multiclass_nms/{agnostic}/{path.stem}"] = rows
np.savez(output, **found)
