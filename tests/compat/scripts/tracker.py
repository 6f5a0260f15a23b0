"""A script in the idiom of ByteTrack's demo: python tracker.py WEIGHTS COCO_FOLDER FRAMES OUTPUT.npz

It follows boxes by their overlap, through frames that pan over a photo.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from yolox.data.data_augment import preproc
from yolox.exp import get_exp
from yolox.utils import bboxes_iou, fuse_model, postprocess

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def for_normalised_rgb(state):
    """Return the weights with a stem that takes the pixels of 2021."""
    stem = "backbone.backbone.stem.conv"
    mean, std = (255 * torch.tensor(values).repeat(4).view(12, 1, 1) for values in (MEAN, STD))
    kernel = state[f"{stem}.conv.weight"].unflatten(1, (4, 3)).flip(2).flatten(1, 2)
    state[f"{stem}.conv.weight"] = kernel * std
    state[f"{stem}.bn.running_mean"] -= (kernel * mean).sum((1, 2, 3))
    return state


weights, coco, count, output = sys.argv[1:]
exp = get_exp(None, "yolox-nano")
exp.merge(["test_conf", "0.1"])
exp.test_size = (256, 448)
model = exp.get_model().to(torch.device("cpu"))
model.eval()
model.load_state_dict(for_normalised_rgb(torch.load(weights, map_location="cpu")["model"]))
model = fuse_model(model)
model.head.decode_in_inference = False  # As for TensorRT, whose engine leaves the decoding to the head.
decoder = model.head.decode_outputs

photo = cv2.imread(str(sorted(Path(coco, "val2017").iterdir())[1]))
found, last = {}, None
for number in range(int(count)):
    frame = np.roll(photo, 2 * number, axis=1)
    pixels, ratio = preproc(frame, exp.test_size, MEAN, STD)
    with torch.no_grad():
        outputs = model(torch.from_numpy(pixels).unsqueeze(0).float())
        outputs = decoder(outputs, dtype=outputs.type())
    [rows] = postprocess(outputs, exp.num_classes, exp.test_conf, exp.nmsthre)
    rows[:, :4] /= ratio
    found[f"boxes/{number}"] = rows.numpy()
    if last is not None:
        found[f"links/{number}"] = torch.stack(bboxes_iou(rows[:, :4], last[:, :4]).max(dim=1), 1).numpy()
    last = rows
np.savez(output, **found)
