"""The command lines of YOLOX's demo.py and export_onnx.py, as those of `detector predict` and `detector export`."""

import argparse
import os
import sys
from collections.abc import Sequence

from detector.errors import SettingError
from detector.exp.parse import parse_overrides


def demo_command(argv: Sequence[str]) -> list[str]:
    """Translate the arguments of YOLOX's demo.py into those of `detector predict`."""
    parser = _parser("YOLOX's demo. `detector predict` does the same and more.")
    add = parser.add_argument
    add("--path", help="an image, a folder of images, or a video")
    add("--camid", type=int, help="the webcam's number (default: 0)")
    add("--save_result", action="store_true", help="save into output_dir/NAME/vis_res; else video is shown")
    add("--device", help="cpu (the default) or gpu")
    add("--conf", default="0.3", help="the confidence threshold (default: %(default)s)")
    add("--nms", default="0.3", help="the IoU threshold of NMS (default: %(default)s)")
    add("--tsize", help="the input size")
    add("--fp16", action="store_true", help="compute in half precision")
    add("--fuse", action="store_true", help="changes nothing: BatchNorm is always fused")
    add("--trt", action="store_true", help="not supported")
    add("words", nargs="*", metavar="image|video|webcam [key value]", help="the input's kind, then settings")
    args = parser.parse_intermixed_args(argv)
    kind, *words = args.words or [None]
    if kind not in ("image", "video", "webcam"):
        parser.error("say image, video or webcam first.")
    if args.trt:
        parser.error(
            "--trt is not supported. Build an engine from the output of tools/export_onnx.py instead."
        )
    if kind != "webcam" and args.path is None:
        parser.error(f"give the {kind} with --path.")
    if args.fuse:
        _say("--fuse changes nothing: BatchNorm is always fused for inference.")
    unused_flag, unused = ("--path", args.path) if kind == "webcam" else ("--camid", args.camid)
    if unused is not None:
        _say(f"{unused_flag} has no meaning with `{kind}`.")
    if kind == "image" and not args.save_result:
        _say("Without --save_result, the detections are only counted.")

    settings = _settings(parser, words)
    # As in YOLOX, these two flags have defaults, but a setting that is typed is not passed over for a default.
    for flag, name in (("conf", "test_conf"), ("nms", "nmsthre")):
        if getattr(args, flag) != parser.get_default(flag) or name not in settings:
            settings[name] = getattr(args, flag)
    device = args.device or settings.get("device", "cpu")
    settings["device"] = "cuda" if device == "gpu" else device
    source = str(args.camid or 0) if kind == "webcam" else args.path
    return [
        "predict",
        os.path.join(os.curdir, source) if source.startswith("-") else source,  # noqa: PTH118  Path drops the dot.
        *_model_flags(args),
        *_flags(tsize=args.tsize, fp16=args.fp16),
        *_flags(no_save=not args.save_result, show=kind != "image" and not args.save_result),
        *(f"{name}={value}" for name, value in settings.items()),
    ]


def export_command(argv: Sequence[str]) -> list[str]:
    """Translate the arguments of YOLOX's export_onnx.py into those of `detector export`."""
    parser = _parser("YOLOX's ONNX export. `detector export` does the same and more.")
    add = parser.add_argument
    add("--output-name", default="yolox.onnx", help="the file to write (default: %(default)s)")
    add("--input", default="images", help="the input's name (default: %(default)s)")
    add("--output", default="output", help="the output's name (default: %(default)s)")
    add("-o", "--opset", default="11", help="ONNX's opset (default: %(default)s)")
    add("--batch-size", help="the batch size (default: 1)")
    add("--dynamic", action="store_true", help="let it take any number of images")
    add("--decode_in_inference", action="store_true", help="decode the boxes in the graph")
    add("--no-onnxsim", action="store_true", help="changes nothing: onnx-simplifier is never run")
    add("words", nargs="*", metavar="key value", help="settings")
    args = parser.parse_intermixed_args(argv)
    if args.no_onnxsim:
        _say("--no-onnxsim changes nothing: onnx-simplifier is never run.")
    if args.dynamic and args.batch_size is not None:
        _say("--batch-size has no meaning with --dynamic.")
    return [
        "export",
        *_model_flags(args),
        *_flags(output=args.output_name, input_name=args.input, output_name=args.output),
        *_flags(format="onnx", opset=args.opset, form="decoded" if args.decode_in_inference else "raw"),
        *_flags(dynamic=args.dynamic, batch_size=None if args.dynamic else args.batch_size),
        *(f"{name}={value}" for name, value in _settings(parser, args.words).items()),
    ]


def _parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("-f", "--exp_file", metavar="EXP.py", help="an experiment file")
    add("-n", "--name", help="a preset, such as yolox-s")
    add("-c", "--ckpt", help="a checkpoint (default: best_ckpt.pth in the run's folder)")
    add("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    add("--legacy", action="store_true", help="for weights from before August 2021")
    add("--names", metavar="A,B|FILE", help="the class names in order, or a file with one on each line")
    return parser


def _model_flags(args: argparse.Namespace) -> list[str]:
    if args.exp_file and args.name:
        _say("-n has no meaning beside -f.")
        args.name = None
    names = "exp_file", "name", "ckpt", "experiment_name", "legacy", "names"
    return _flags(**{name: getattr(args, name) for name in names})


def _flags(**values: str | bool | None) -> list[str]:
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items() if value]


def _settings(parser: argparse.ArgumentParser, words: Sequence[str]) -> dict[str, str]:
    try:
        return parse_overrides(words)
    except SettingError as error:
        parser.error(str(error))


def _say(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
