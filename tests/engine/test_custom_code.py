"""Users' own transforms, losses and objectives, and what happens when their methods return the wrong thing."""

import shutil
from pathlib import Path

import pytest
import torch

import detector
from tests.engine.runs import TINY, signal_at
from tests.processes import Command

ROOT = Path(__file__).parents[2]

LEARNT_WEIGHT = """
        def get_objective(self, model):
            class Weighted(detector.losses.Objective):
                def forward(self, batch):
                    self.steps += 1
                    terms = super().forward(batch)
                    return terms | {"obj": terms["obj"] * self.scale.exp() - self.scale * self.steps}
            objective = Weighted(model, self.get_loss())
            objective.scale = torch.nn.Parameter(torch.zeros(()))
            objective.register_buffer("steps", torch.zeros(()))
            return objective
"""
LEARNT_LOSS = """
        def get_loss(self):
            class Weighted(detector.losses.YOLOXLoss):
                def forward(self, *inputs):
                    terms = super().forward(*inputs)
                    return terms | {"obj": terms["obj"] * self.scale.exp() - self.scale}
            loss = Weighted()
            loss.scale = torch.nn.Parameter(torch.zeros(()))
            return loss
"""


@pytest.mark.parametrize("settings", ["", "recipe=yolox accumulate=2"])
def test_an_objectives_own_state_is_trained_resumed_and_never_deployed(run, other_run, cli, settings):
    assert cli(*other_run.words(settings, LEARNT_WEIGHT)).returncode == 0
    assert cli(*run.words(settings, LEARNT_WEIGHT + signal_at(3))).returncode == 143
    assert cli(*run.words("--resume", LEARNT_WEIGHT)).returncode == 0
    run.assert_same_as(other_run)
    own = run.checkpoint()["training"]["objective"]
    torch.testing.assert_close(own, other_run.checkpoint()["training"]["objective"], rtol=0, atol=0)
    assert set(own) == {"scale", "steps"}
    assert bool(own["scale"])
    assert own["steps"] == (24 if settings else 12)
    assert detector.load(
        run.folder / "best_ckpt.pth"
    ).classes  # Without the file, so with no weight to spare.


def test_a_run_saved_without_its_losss_parameters_resumes_and_trains_them(run, cli):
    cli(*run.words("max_epoch=1 recipe=yolox"))
    assert cli(*run.words("--resume", LEARNT_LOSS)).returncode == 0
    assert run.checkpoint()["training"]["objective"]["loss.scale"] != 0


def test_on_two_ranks_a_layer_used_only_in_training_learns_and_an_unused_one_is_no_obstacle(run, tmp_path):
    body = """
        def get_model(self):
            model = super().get_model()
            model.gain, model.unused = torch.nn.Parameter(torch.ones(())), torch.nn.Linear(1, 1)
            model.register_forward_hook(lambda model, _, raw: raw * model.gain if model.training else raw)
            return model
    """
    ranks = Command.as_ranks(2, run.words("batch_size=8 max_epoch=1", body + LEARNT_LOSS), tmp_path)
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    training = run.checkpoint()["training"]
    assert training["raw_model"]["gain"] != 1
    assert training["objective"]["loss.scale"] != 0


def test_a_callback_finishes_the_run_on_all_ranks_with_that_epochs_weights_and_a_report(run, cli, tmp_path):
    body = """
        def get_callbacks(self):
            class Enough(detector.Callback):
                def should_stop(self, row):
                    return "ap" in row and row["epoch"] == 1
                def on_end(self, error):
                    print("ended with", error)
            return [Enough()]
    """
    ranks = Command.as_ranks(2, run.words("max_epoch=9 eval_interval=1 report=true", body), tmp_path)
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert "ended with None" in ranks[0].output
    assert run.checkpoint("best")["step"] == 6
    assert (run.folder / "report/index.html").exists()

    assert cli(*run.words("--resume max_epoch=9", body)).returncode == 0
    assert run.checkpoint()["step"] == 6
    assert cli(*run.words("--resume max_epoch=2 no_aug_epochs=1", body)).returncode == 0
    assert run.checkpoint()["step"] == 12


def test_the_distillation_example_learns_from_its_teacher(run, cli):
    cli(*run.words("max_epoch=1 width=0.125"))
    teacher = shutil.copy(run.folder / "best_ckpt.pth", run.root / "teacher.pth")
    words = "train", "-f", ROOT / "exps/distillation.py", f"data_dir={run.data}", f"output_dir={run.root}"
    result = cli(*words, *TINY.split(), "max_epoch=1", f"teacher={teacher}", "-expn", run.name, "--overwrite")
    assert result.returncode == 0, result.stderr
    assert run.rows("loss")[-1]["distill_loss"] > 0
    kept = {
        key.removeprefix("teacher."): value
        for key, value in run.checkpoint()["training"]["objective"].items()
    }
    torch.testing.assert_close(kept, torch.load(teacher)["model"], rtol=0, atol=0)


def test_a_transform_gives_the_same_run_in_spawned_workers_and_after_a_resume(run, other_run, cli, tmp_path):
    body = """
        darkness = 3
        def get_transform(self):
            return lambda sample, rng: sample.replace(
                image=sample.image // int(rng.integers(1, self.darkness)), boxes=sample.boxes + torch.rand(1).item()
            )
    """
    cli(*other_run.words("", body))
    assert cli(*run.words("", body + signal_at(4))).returncode == 143
    result = cli(*run.words("--resume data_num_workers=1 worker_start_method=spawn", body))
    assert result.returncode == 0, result.stderr
    run.assert_same_as(other_run)
    cli(*other_run.words("--overwrite max_epoch=1"))
    assert other_run.rows("loss")[0]["loss"] != run.rows("loss")[0]["loss"]


@pytest.mark.parametrize(
    ("method", "value"),
    [
        *((name, "3") for name in ("get_data", "get_model", "get_loss", "get_objective", "get_augmentation")),
        *((name, "3") for name in ("get_transform", "get_optimizer", "get_lr_scheduler", "get_random_size")),
        ("get_model", "None"),
        ("get_callbacks", "None"),
        ("get_callbacks", "[detector.Callback]"),
        ("get_transform", "lambda sample, rng: sample.image"),
        ("get_objective", "torch.nn.Identity()"),
        ("get_loss", "type('Bare', (torch.nn.Module,), {'forward': lambda _, raw, *rest: raw.sum()})()"),
        ("get_loss", "type('Wide', (torch.nn.Module,), {'forward': lambda _, raw, *rest: {'a': raw}})()"),
    ],
)
def test_a_wrong_return_value_names_its_method(run, cli, method, value):
    result = cli(*run.words("", f"def {method}(self, *arguments):\n    return {value}"))
    assert result.returncode == 2, result.stderr
    assert method in result.stderr.splitlines()[-1], result.stderr
