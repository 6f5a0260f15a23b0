"""What settings and flags choose among. It stands apart from the code that does the work, so parsing imports none."""

from typing import Literal

TaskName = Literal["boxes", "rotated", "keypoints", "masks"]
Activation = Literal["silu", "relu", "lrelu"]
Precision = Literal["fp32", "bf16", "fp16"]
OptimizerType = Literal["sgd", "adamw", "muon"]
ScheduleName = Literal["yoloxwarmcos", "warmcos", "wsd", "cos", "multistep"]
TrackerName = Literal["mlflow", "wandb"]
EraseMode = Literal["const", "rand", "pixel"]
"""What fills an erased rectangle: grey, one random colour, or noise."""

SplitRule = Literal["group", "name"]
DEFAULT_VAL_FRACTION = 0.1
SPLITS = ("train", "val", "test", "all")
"""What can be scored. "all" joins every split that has boxes."""

ExportFormat = Literal["onnx", "pt2", "openvino", "ncnn", "litert"]
ExportPrecision = Literal["fp32", "fp16", "int8"]
Form = Literal["raw", "decoded", "nms"]
OPSET = 18
"""The default, and the oldest that torch's present exporter writes."""
OLDEST_OPSET = 11
