"""Tiny runs, and reading what they leave behind."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

TINY = (
    "width=0.0625 depth=0.33 input_size=64 random_size=2,3 seed=0 num_threads=1 data_num_workers=0 device=cpu "
    "report=false precision=fp32"  # Unset, the precision would depend on the CPU that runs the tests.
)


@dataclass
class Run:
    """22 images at batch 4 make an epoch of 6 steps."""

    data: Path
    root: Path
    name: str = "run"

    @property
    def folder(self):
        return self.root / self.name

    def words(self, settings="", exp=None):
        source = ["-f", self.experiment(exp)] if exp else ["-n", "yolox-tiny"]
        data = [] if "sources=" in settings else [f"data_dir={self.data}"]
        own = f"{TINY} batch_size=4 max_epoch=2 {settings}".split()
        return ["train", *source, *data, f"output_dir={self.root}", f"exp_name={self.name}", *own]

    def experiment(self, body):
        path = self.root / "some folder" / f"{self.name}.py"
        path.parent.mkdir(exist_ok=True)
        head = "import os, random, signal, time\nimport torch\nimport detector.exp\nfrom detector import distributed\n"
        path.write_text(
            f"{head}\nclass Exp(detector.exp.Exp):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        )
        return path

    def rows(self, having="step"):
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [row for row in rows if having in row]

    def checkpoint(self, name="latest"):
        return torch.load(self.folder / f"{name}_ckpt.pth", weights_only=True)

    def settings(self):
        return json.loads((self.folder / "settings.json").read_text())

    def assert_same_as(self, other):
        mine, theirs = self.checkpoint(), other.checkpoint()
        torch.testing.assert_close(mine["model"], theirs["model"], rtol=0, atol=0)
        assert mine["training"]["updater"].pop("parameters") == theirs["training"]["updater"].pop(
            "parameters"
        )
        for part in ("raw_model", "updater", "timeline"):
            torch.testing.assert_close(mine["training"][part], theirs["training"][part], rtol=0, atol=0)
        keys = "step", "loss", "ap", "height"
        assert [[row.get(key) for key in keys] for row in self.rows()] == [
            [row.get(key) for key in keys] for row in other.rows()
        ]


def in_loss(statement):
    """An experiment whose loss runs `statement` in every step; it sees `calls`, `raw`, `targets` and `terms`."""
    return f"""
        def get_loss(self):
            loss, calls = super().get_loss(), 0
            def hook(module, inputs, terms):
                nonlocal calls
                if not module.training:
                    return
                calls += 1
                raw, targets = inputs[:2]
                {statement}
            loss.register_forward_hook(hook)
            return loss
    """


def signal_at(call, name="SIGTERM"):
    return in_loss(f"calls == {call} and os.kill(os.getpid(), signal.{name})")


def stall_at(call):
    """An experiment that hangs in this step. Only then does the watchdog's clock race, so no slow step trips it."""
    return in_loss(f"from tests.processes import hang; calls == {call} and hang()")


FROZEN = """
        def get_model(self):
            return super().get_model().eval()
"""
