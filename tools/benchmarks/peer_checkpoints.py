"""The reference's side of `interchange.py`, run in its own environment."""

import sys
from pathlib import Path

import torch
from yolox.config import YoloxConfig


def save(config: YoloxConfig, folder: Path) -> None:
    model, optimizer = config.get_model(), config.get_optimizer(2)
    targets = torch.tensor([[[0.0, 30, 30, 20, 20]], [[1, 64, 64, 100, 100]]])
    model(255 * torch.rand(2, 3, 128, 128), targets)["total_loss"].backward()
    optimizer.step()
    content = {"start_epoch": 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(content, folder / "theirs.pth")
    momentum = {name: optimizer.state[each]["momentum_buffer"] for name, each in model.named_parameters()}
    torch.save(momentum, folder / "momentum.pt")


@torch.no_grad()
def load(config: YoloxConfig, folder: Path) -> None:
    model, images = config.get_model().eval(), 255 * torch.rand(1, 3, 96, 128)
    model.load_state_dict(torch.load(folder / "ours.pth", map_location="cpu")["model"], strict=True)
    model.head.decode_in_inference = False
    torch.save((images, model(images)), folder / "output.pt")


if __name__ == "__main__":
    job, name, scratch = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    configuration = YoloxConfig.get_named_config(f"yolox_{name}")
    configuration.num_classes = torch.load(scratch / "classes.pt")
    torch.manual_seed(0)
    {"save": save, "load": load}[job](configuration, scratch)
