"""Ultralytics' side of the comparison, run offline in its own environment. Only its loader is called."""

# ruff: noqa: PLC0415
import argparse
import os
import sys
import tempfile

import workloads
import yaml
from workloads import Figures


def loading(args: argparse.Namespace) -> Figures:
    from ultralytics import settings
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    settings.update(sync=False)
    overrides = {"imgsz": args.size, "task": "segment" if "task=masks" in args.settings else "detect"}
    config = get_cfg(overrides=overrides | ({"mixup": 1.0, "degrees": 10.0} if args.mixup else {}))
    names = yaml.safe_load((args.data / "data.yaml").read_text())["names"]
    data = {"names": names, "nc": len(names), "channels": 3}
    dataset = build_yolo_dataset(config, str(args.data / "images/train"), args.batch, data)
    return workloads.time_batches(build_dataloader(dataset, args.batch, workers=0, device="cpu"), args)


if __name__ == "__main__":
    # It would borrow Albumentations from our tests, and be slower than it is as installed.
    sys.modules["albumentations"] = None
    with tempfile.TemporaryDirectory() as own_settings:  # It reads these as it is imported.
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=own_settings)
        workloads.run_one(loading=loading)
