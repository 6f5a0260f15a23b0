"""Export a model, then run the result beside PyTorch. Example: detector export -c best_ckpt.pth --output m.onnx"""

import argparse
from pathlib import Path
from typing import cast, get_args

from loguru import logger

from detector.choices import OLDEST_OPSET, OPSET, ExportFormat, ExportPrecision, Form
from detector.cli.trained import add_model_arguments, model_from
from detector.errors import SettingError
from detector.exp.parse import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "a checkpoint")
    add = parser.add_argument_group("the export").add_argument
    add(
        "--output",
        type=Path,
        metavar="PATH",
        help="the file or the folder (default: beside the checkpoint)",
    )
    add(
        "--format",
        choices=get_args(ExportFormat),
        help="pt2 is torch.export's (default: as PATH ends, or onnx)",
    )
    add("--int8", action="store_true", help="quantize, calibrating on the run's images or those of data_dir")
    add("--symmetric", action="store_true", help="write ONNX's INT8 as TensorRT takes it, not for a CPU")
    add("--no-score", action="store_true", help="do not measure its AP and time on the validation images")
    add(
        "--form",
        choices=get_args(Form),
        help="how much post-processing it holds (default: raw, or decoded for another task or a custom decode)",
    )
    add("-b", "--batch-size", type=int, metavar="N", help="a fixed batch size (default: 1)")
    add("--dynamic", action="store_true", help="let it take any number of images")
    add("--opset", type=int, metavar="N", help=f"ONNX's, from {OLDEST_OPSET} on (default: {OPSET})")
    add("--input-name", metavar="NAME", help="in ONNX (default: images)")
    add("--output-name", metavar="NAME", help="in ONNX (default: output)")


def run(args: argparse.Namespace) -> None:
    if args.dynamic and args.batch_size is not None:
        raise SettingError("--dynamic takes any batch size. Leave out -b.")
    settings = parse_overrides(args.settings)
    # Here --fp16 is the precision of the export. The checkpoint that it is compared with stays in fp32.
    precision = cast(ExportPrecision, args.precision or settings.get("precision", "fp32"))
    args.precision = "fp32"
    if args.int8 and precision != "fp32":
        raise SettingError(f"An export has one precision. Choose --int8 or {precision}.")
    if (args.conf or args.recall) and args.form != "nms":
        logger.info(
            "The thresholds go into the metadata, for the runner. --form nms builds them into the graph."
        )
    # Tracing happens on the CPU, so a GPU would only be held for nothing.
    detector, exp = model_from(args, device=settings.get("device", "cpu"))
    from detector.deploy.export import export
    from detector.deploy.write import default_name

    beside = Path(detector.path.name) if args.ckpt == "pretrained" else detector.path
    export(
        detector,
        args.output or beside.with_name(default_name(beside.stem, args.format or "onnx")),
        form=args.form,
        batch_size=None if args.dynamic else 1 if args.batch_size is None else args.batch_size,
        opset=args.opset,
        input_name=args.input_name,
        output_name=args.output_name,
        format=args.format,
        precision="int8" if args.int8 else precision,
        exp=exp,
        score=not args.no_score,
        symmetric=args.symmetric,
    )
