"""Describe this machine, try a training step on its devices, and give a remedy for each problem.

Exits with 0 if it finds none, and otherwise with 1.
"""

import argparse
from typing import get_args

from detector.choices import Precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: every GPU, or else the CPU)")
    parser.add_argument("--precision", choices=get_args(Precision), help="(default: the device's own)")
    parser.add_argument(
        "--compile", action="store_true", help="also try the compiler that compile=true needs"
    )


def run(args: argparse.Namespace) -> None:
    from detector.cli.checkup import examine

    examine(args.device, args.precision, args.compile)
