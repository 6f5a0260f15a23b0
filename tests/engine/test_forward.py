import pytest
import torch

from detector import devices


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
