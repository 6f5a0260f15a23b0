"""YOLOX's blocks and datasets as scripts use them: python parts.py WEIGHTS COCO_FOLDER IMAGES OUTPUT.npz"""

import sys
import zlib

import numpy as np
import torch
from yolox.data import COCODataset, ValTransform
from yolox.models import network_blocks as blocks
from yolox.utils import bboxes_iou, fuse_model, xyxy2cxcywh, xyxy2xywh


def drawn(name, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


_, coco, count, output = sys.argv[1:]
found = {}
for number, block in enumerate(
    [
        blocks.BaseConv(8, 12, 4, 2, groups=2, bias=True, act="lrelu"),
        blocks.DWConv(8, 12, 5, 2, act="relu"),
        blocks.Bottleneck(8, 8),
        blocks.Bottleneck(8, 12, expansion=0.25, depthwise=True),
        blocks.CSPLayer(8, 12, n=2, expansion=0.75),
        blocks.CSPLayer(8, 8, 1, False, depthwise=True),
        blocks.ResLayer(8),
        blocks.SPPBottleneck(8, 12, kernel_sizes=(3, 7)),
        blocks.Focus(8, 12, ksize=3, stride=2),
    ]
):
    for key, tensor in block.state_dict().items():
        tensor.copy_(drawn(key, *tensor.shape) - 0.5 * (tensor.ndim == 4))
    with torch.no_grad():
        found[f"blocks/{number}"] = block.eval()(drawn("input", 2, 8, 12, 16)).numpy()
        found[f"blocks/{number}/fused"] = fuse_model(block)(drawn("input", 2, 8, 12, 16)).numpy()

boxes = (100 * drawn("boxes", 9, 2, 2)).sort(dim=1).values.flatten(1)
found["geometry/iou"] = torch.stack([bboxes_iou(boxes, boxes[:4], xyxy) for xyxy in (True, False)]).numpy()
found["geometry/formats"] = np.stack([convert(boxes.clone().numpy()) for convert in (xyxy2xywh, xyxy2cxcywh)])

plain = COCODataset(coco, "instances_val2017.json", "val2017", (320, 320))
legacy = COCODataset(coco, "instances_val2017.json", "val2017", (320, 320), ValTransform(legacy=True))
found["dataset/ids"] = np.array([*plain.ids, *plain.class_ids, len(plain.coco.anns)])
for i in range(int(count)):
    image, labels, size, image_id = plain[i]
    found[f"dataset/{i}/image"], found[f"dataset/{i}/labels"] = image, labels
    found[f"dataset/{i}/info"] = np.array([*size, *image_id])
    found[f"dataset/{i}/input"] = legacy[i][0]
np.savez(output, **found)
