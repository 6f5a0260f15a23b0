"""What each export costs in AP, and gains in time and size.

    python tools/benchmarks/export.py yolox_nano.pth COCO -n yolox-nano
    python tools/benchmarks/export.py runs/mine/best_ckpt.pth DATA --only onnx openvino

AP is on the validation images at confidence 0.001. Times are CPU time on one thread, from letterboxed pixels to
detections, with all models taking turns, so that other work on the machine affects them alike.
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import machine

import detector
from detector.deploy.calibration import images_of
from detector.deploy.export import milliseconds, weights_size
from detector.deploy.write import TARGETS, default_name, size_of
from detector.exp import Exp, get_exp


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ckpt", type=Path)
    parser.add_argument(
        "data", type=Path, help="its training images calibrate, and its validation images score"
    )
    parser.add_argument("-n", "--name", help="the preset, for YOLOX's checkpoints")
    installed = [name for name, target in TARGETS.items() if all(map(find_spec, target.libraries))]
    parser.add_argument(
        "--only", nargs="+", choices=TARGETS, default=installed, help="default: all installed"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    settings = {"data_dir": args.data, "test_conf": 0.001, "device": "cpu", "num_threads": 1}
    exp = (get_exp(name=args.name) if args.name else Exp()).update(**settings)
    original = detector.load(args.ckpt, exp)

    models, sizes = {("checkpoint", "fp32"): original}, [weights_size(original)]
    with TemporaryDirectory() as folder:
        for format in args.only:
            for precision in TARGETS[format].precisions:
                path = Path(folder, default_name(precision, format))
                detector.export(original, path, precision=precision, exp=exp, score=False)
                models[format, precision] = detector.load(path, exp)
                sizes.append(size_of(path))
        aps = [detector.evaluate(exp, model).ap for model in models.values()]
    image = images_of(exp, "val", original.options, 1)
    times = milliseconds([*models.values()], image, clock=time.process_time)

    print(f"{args.ckpt.name} at {original.size} on {args.data.name}; {machine()}\n")
    print("| Format | Precision | AP | ms | MB |\n|---|---|---|---|---|")
    for (format, precision), ap, ms, size in zip(models, aps, times, sizes, strict=True):
        print(f"| {format} | {precision} | {ap:.4f} | {ms:.1f} | {size / 1e6:.2f} |")


if __name__ == "__main__":
    main()
