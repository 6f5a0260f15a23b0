"""What the commands that build a model share: choosing the experiment, and the ranks to run it on."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from loguru import logger

from detector.errors import SettingError
from detector.exp.parse import parse_overrides
from detector.runtime.ownership import is_launched_rank

if TYPE_CHECKING:
    from detector.exp import Exp


def add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--exp_file", "--exp-file", metavar="EXP.py", help="an experiment file")
    parser.add_argument("-n", "--name", help="a preset: yolox-nano, -tiny, -s, -m, -l, -x or -darknet53")
    parser.add_argument("--fp16", action="store_const", const="fp16", dest="precision", help="precision=fp16")
    parser.add_argument(
        "--legacy", action="store_const", const=True, help="for weights from before August 2021"
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", help="settings; `key value` works too")


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    ranks = parser.add_argument_group("several GPUs and machines")
    ranks.add_argument(
        "-d", "--devices", type=int, metavar="N", help="ranks on this machine (default: one a GPU)"
    )
    ranks.add_argument("--num_machines", "--num-machines", type=int, default=1, metavar="N")
    ranks.add_argument("--machine_rank", "--machine-rank", type=int, default=0, metavar="R")
    ranks.add_argument("--dist-url", metavar="tcp://HOST:PORT", help="where machine 0 listens")
    ranks.add_argument("--dist-backend", choices=["nccl", "gloo"])


def experiment_from(args: argparse.Namespace, *, required: bool, **flags: Any) -> Exp:
    """Build the command's experiment. `flags` are settings with flags of their own: None where not given."""
    from detector.exp import Exp, get_exp

    flags |= {
        "precision": args.precision,
        "legacy": args.legacy,
        "dist_backend": vars(args).get("dist_backend"),
    }
    given = {name: value for name, value in flags.items() if value is not None}
    settings = parse_overrides(args.settings) | given
    if args.exp_file:
        from detector.compat import load_experiment

        if args.name:
            logger.warning("-n has no effect beside -f.")
        exp = load_experiment(args.exp_file, **settings)
        exp._typed = frozenset(settings)
        return exp
    if required and not args.name:
        raise SettingError("Give either an experiment file (-f exps/finetune.py) or a preset (-n yolox-s).")
    return (get_exp(name=args.name) if args.name else Exp()).update(**settings)


def ran_as_ranks(args: argparse.Namespace, exp: Exp, *, shares_batches: bool) -> bool:
    """If the command asks for several ranks, run it again as each of them, and wait for them."""
    from detector import devices
    from detector.exp.checks import check_settings

    if is_launched_rank():
        return False
    ranks = devices.default_ranks(exp.device) if args.devices is None else args.devices
    if ranks < 0 or args.num_machines < 1:
        raise SettingError("-d cannot be negative, and --num_machines must be at least 1.")
    if ranks == 0:  # YOLOX takes it for one, so it is in many a script.
        logger.warning("-d counts ranks and chooses no device, so -d 0 runs as -d 1.")
        ranks = 1
    if args.num_machines == 1 and (args.dist_url or args.machine_rank):
        logger.warning("--dist-url and --machine_rank have no effect on one machine.")
    if ranks * args.num_machines == 1:
        return False
    check_settings(exp, ranks * args.num_machines if shares_batches else 1)
    from detector.runtime.launch import launch

    launch(args.argv, ranks, args.num_machines, args.machine_rank, args.dist_url)
    return True
