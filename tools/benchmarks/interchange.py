"""Whether checkpoints pass between us and the reference, both ways. It exits with 1 if they do not.

    python tools/benchmarks/interchange.py [--models nano s]

The reference trains a step and saves as its trainer does. We resume that for an epoch at a rate of 0 with no
gradient, so its momentum can be told apart weight by weight. It then loads our checkpoint, and runs it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import torch

from detector import train
from detector.checkpoint import load_checkpoint, load_weights
from detector.datasets.synthetic import draw_shapes
from detector.exp import get_exp
from detector.losses import YOLOXLoss


def peer(job: str, model: str, folder: Path) -> None:
    subprocess.run(
        [harness.PEER_PYTHON, harness.HERE / "peer_checkpoints.py", job, model, folder], check=True
    )


def without_gradient() -> torch.nn.Module:
    loss = YOLOXLoss()
    loss.register_forward_hook(lambda _, __, terms: {name: 0 * term for name, term in terms.items()})
    return loss


def differences(model: str, folder: Path) -> tuple[float, float]:
    """The largest, in the momentum that we took over and in the output that it gets from our weights."""
    data = draw_shapes(folder / "data", train=2, val=2, size=64, seed=0)
    exp = get_exp(name=model).update(
        data_dir=data, output_dir=folder, input_size=64, batch_size=2, max_epoch=2
    )
    exp.update(lr=0, weight_decay=0, report=False, device="cpu").get_loss = without_gradient
    torch.save(len(exp.get_data(data, ["train"]).classes), folder / "classes.pt")
    peer("save", model, folder)

    ours = load_checkpoint(train(exp, folder / "theirs.pth", resume=True) / "latest_ckpt.pth")
    updater, theirs = ours.training["updater"], torch.load(folder / "momentum.pt")
    momentum = max(
        (updater["optimizer"][number]["momentum_buffer"] / exp.momentum - theirs[name]).abs().max()
        / theirs[name].abs().max().clamp(min=1e-12)
        for number, name in enumerate(updater["parameters"])
    )

    ours.path.rename(folder / "ours.pth")
    peer("load", model, folder)
    images, expected = torch.load(folder / "output.pt")
    load_weights(network := exp.get_model().eval(), ours)
    raw = network(images).detach()
    return float(momentum), float(
        (torch.cat([raw[..., :4], raw[..., 4:].sigmoid()], 2) - expected).abs().max()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=["nano", "s"])
    harness.install_peer()
    worst = 0.0
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            found = differences(name, Path(scratch))
        print(f"{name}: momentum differs by {found[0]:.1e} of its size, and outputs by {found[1]:.1e}")
        worst = max(worst, *found)
    sys.exit(not worst < 1e-4)
