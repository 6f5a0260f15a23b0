"""Run an export of `detector` on a device. Copy this file: it needs only NumPy, OpenCV and the export's runtime.

    python standalone.py model.onnx photo.jpg ...       # or model_openvino, model_ncnn, model_litert

or, in a program: `boxes, scores, labels = Model("model.onnx")(cv2.imread("photo.jpg"))`.
"""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np

# Both report to their makers unless told otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


# Each of these returns a function from the input to the output, the batch size, and the metadata.
def open_onnx(path):
    import onnxruntime  # noqa: PLC0415

    session = onnxruntime.InferenceSession(str(path))
    [images], entries = session.get_inputs(), session.get_modelmeta().custom_metadata_map
    batch = images.shape[0] if isinstance(images.shape[0], int) else 1
    metadata = {}
    for key, value in entries.items():
        with contextlib.suppress(ValueError):  # Other tools add entries of their own, which need not be JSON.
            metadata[key] = json.loads(value)
    return lambda pixels: session.run(None, {images.name: pixels})[0], batch, metadata


def open_openvino(path):
    import openvino  # noqa: PLC0415

    model = openvino.Core().compile_model(path / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    batch = max(model.input().partial_shape[0].get_min_length(), 1)
    return lambda pixels: model(pixels)[0], batch, json.loads((path / "metadata.json").read_bytes())


def open_ncnn(path):
    import ncnn  # noqa: PLC0415

    net = ncnn.Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(str(path / "model.param")) or net.load_model(str(path / "model.bin")):
        raise ValueError(f"ncnn cannot read {path}.")

    def run(pixels):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(pixels[0]).clone())
            return np.array(extractor.extract("out0")[1])[None]

    return run, 1, json.loads((path / "metadata.json").read_bytes())


def open_litert(path):
    from ai_edge_litert.interpreter import Interpreter  # noqa: PLC0415

    run = Interpreter(str(path / "model.tflite")).get_signature_runner()
    return lambda pixels: run(args_0=pixels)["output_0"], 1, json.loads((path / "metadata.json").read_bytes())


FOLDERS = {"model.xml": open_openvino, "model.param": open_ncnn, "model.tflite": open_litert}


class Model:
    """An export, with the thresholds that it was exported with unless `confidence` is given."""

    def __init__(self, path, confidence=None):
        path = Path(path)
        opener = next((each for name, each in FOLDERS.items() if (path / name).exists()), open_onnx)
        self.run, self.batch_size, self.metadata = opener(path)
        if self.metadata.get("format_version") != 1:
            raise ValueError(f"{path} is not an export of detector in the format that this file reads.")
        if tile := self.metadata.get("settings", {}).get("test_tile"):
            warnings.warn(f"{path} was trained for tiles of {tile} pixels: call it on those.", stacklevel=2)
        self.classes, self.thresholds = self.metadata["classes"], self.metadata["thresholds"]
        self.confidence = self.thresholds["confidence"] if confidence is None else confidence
        height, width = self.metadata["size"]
        strides = self.metadata["strides"]
        cells = [(x, y, s) for s in strides for y in range(height // s) for x in range(width // s)]
        self.anchors = np.array(cells, np.float32)

    def __call__(self, image):
        """Return (n, 4) boxes as x1, y1, x2, y2, (n,) scores and (n,) labels for a BGR uint8 image, best first."""
        pixels, ratio = self.prepare(image)
        output = self.run(np.repeat(pixels[None], self.batch_size, axis=0))
        if self.metadata["form"] == "nms":
            rows = output[(output[:, 0] == 0) & (output[:, 5] >= self.confidence)]
            boxes, scores, labels = rows[:, 1:5], rows[:, 5], rows[:, 6].astype(int)
        else:
            boxes, scores, labels = self.candidates(output[0])
            kept = suppress(boxes, scores, labels, self.thresholds["nms"])
            final = vote(kept, boxes, scores, labels) if self.metadata.get("box_voting") else boxes[kept]
            boxes, scores, labels = final, scores[kept], labels[kept]
        boxes = (boxes / ratio).clip(0, image.shape[1::-1] * 2)
        inside = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return boxes[inside], scores[inside], labels[inside]

    def prepare(self, image):
        """Return the letterboxed (3, height, width) input, and the factor by which the image was resized."""
        (height, width), wanted = self.metadata["size"], self.metadata["pixels"]
        ratio = min(height / image.shape[0], width / image.shape[1])
        rows, columns = (max(int(side * ratio), 1) for side in image.shape[:2])
        pixels = np.full((height, width, 3), self.metadata["letterbox"]["padding"], np.float32)
        pixels[:rows, :columns] = cv2.resize(image, (columns, rows))
        if wanted["channels"] == "rgb":
            pixels = pixels[..., ::-1]
        if wanted["mean"]:
            pixels = (pixels / 255 - wanted["mean"]) / wanted["std"]
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32), ratio

    def candidates(self, output):
        """Return the boxes, scores and labels that pass the confidence threshold in one image's output."""
        scores = output[:, 4:5] * output[:, 5:]
        if self.thresholds["multi_label"]:
            anchors, labels = np.nonzero(scores >= self.confidence)
        else:
            anchors = np.flatnonzero(scores.max(axis=1) >= self.confidence)
            labels = scores[anchors].argmax(axis=1)
        centres, sides = output[anchors, :2], output[anchors, 2:4]
        if self.metadata["form"] == "raw":
            cells, strides = self.anchors[anchors, :2], self.anchors[anchors, 2:]
            centres, sides = (centres + cells) * strides, np.exp(sides) * strides
        return np.hstack([centres - sides / 2, centres + sides / 2]), scores[anchors, labels], labels


def suppress(boxes, scores, labels, most_iou):
    """Return the indices that non-maximum suppression keeps within each class, best first."""
    waiting, kept = np.argsort(-scores, kind="stable"), []
    while len(waiting):
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        waiting = rest[(iou(boxes[best], boxes[rest]) <= most_iou) | (labels[rest] != labels[best])]
    return np.array(kept, int)


def vote(kept, boxes, scores, labels):
    """Return each kept box as the mean of those of its class above an IoU of 0.8, weighted by score × IoU."""
    final = boxes[kept]
    for row, own in enumerate(kept):
        overlap = iou(boxes[own], boxes)
        voters = (overlap > 0.8) & (labels == labels[own]) & (scores > 0)
        if voters.any():
            final[row] = np.average(boxes[voters], axis=0, weights=(overlap * scores)[voters])
    return final


def iou(box, others):
    """Return the intersection over union of a box with each of (n, 4) others."""
    shared = (
        (np.minimum(others[:, 2:], box[2:]) - np.maximum(others[:, :2], box[:2])).clip(min=0).prod(axis=1)
    )
    union = (others[:, 2:] - others[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
    return shared / np.maximum(union, 1e-16)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    model = Model(sys.argv[1])
    for file in sys.argv[2:]:
        if (image := cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR)) is None:
            sys.exit(f"OpenCV cannot read {file}.")
        for box, score, label in zip(*(each.tolist() for each in model(image)), strict=True):
            print(
                json.dumps(
                    {"file": file, "name": model.classes[label], "label": label, "score": score, "box": box}
                )
            )
