import pytest
import torch
from torch._dynamo.testing import CompileCounter

from detector import devices
from detector.engine.forward import Forward
from detector.losses import Objective, YOLOXLoss
from detector.models import build_model
from detector.models.yolox import Architecture
from detector.structures import Batch


def batch_of(height, width, boxes):
    images = (torch.rand(2, height, width, 3) * 255).permute(0, 3, 1, 2)
    targets = torch.cat([torch.zeros(2, boxes, 1), torch.rand(2, boxes, 4) * 50 + 5], dim=2)
    return Batch(images, targets, torch.tensor([boxes, 1]), files=(str(boxes),), final_phase=True)


def test_model_and_loss_compile_as_one_graph_for_all_sizes_and_box_counts():
    torch.manual_seed(0)
    torch.compiler.reset()
    model = build_model(Architecture(0.33, 0.0625), 3).to(memory_format=torch.channels_last)
    eager, compiled = (
        Forward(model, Objective(model, YOLOXLoss()), "fp32", compiled) for compiled in (False, True)
    )
    graphs = CompileCounter()
    shapes = [
        (96, 96, 4),
        (128, 128, 1),
        (64, 64, 40),
        (160, 96, 7),
        (96, 192, 130),
        (320, 320, 2),
        (64, 64, 600),
    ]
    with torch.compiler.set_stance(force_backend=graphs):
        for shape in shapes:
            batch = batch_of(*shape)
            torch.testing.assert_close(compiled(batch), eager(batch))
    assert graphs.frame_count == 1


def test_the_batch_size_follows_the_free_memory(run, cli, monkeypatch):
    def chosen(megabytes, settings=""):
        monkeypatch.setattr(devices, "free_memory", lambda device: int(megabytes * 1e6))
        result = cli(*run.words(f"--overwrite max_epoch=1 width=0.125 {settings} -b auto"))
        return run.settings()["batch_size"] if result.returncode == 0 else result.stderr.splitlines()[-1]

    assert 1 < chosen(30) < chosen(10_000) == 8
    assert chosen(30, "random_size=2,4") < chosen(30)
    assert "Not even one image" in chosen(1)


@pytest.mark.cuda
@pytest.mark.parametrize("settings", ["compile=true", "-b auto"])
def test_on_cuda(run, cli, settings):
    assert cli(*run.words(f"device=cuda {settings}")).returncode == 0
    assert run.rows("loss")[-1]["skipped"] == 0


def test_weights_learn_where_moving_a_module_replaces_its_parameters(run, other_run, cli):
    """torch announces this as its future behaviour."""
    assert cli(*run.words("max_epoch=1")).returncode == 0
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        assert cli(*other_run.words("max_epoch=1")).returncode == 0
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    run.assert_same_as(other_run)
