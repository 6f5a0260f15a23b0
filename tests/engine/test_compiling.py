"""`compile=true`. Inductor takes a minute, so here the traced graphs run as they are."""

import copy

import pytest
import torch

from detector.models import fused_norm
from detector.models.blocks import ConvUnit
from tests.engine.runs import signal_at


@pytest.fixture
def graphs(monkeypatch):
    traced = []
    monkeypatch.setattr(fused_norm, "_COMPILED", {})
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs: traced.append(graph) or graph)
    with torch.compiler.set_stance("force_eager"):  # For the trial of the compiler.
        yield traced


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_one_pair_of_graphs_trains_a_unit_as_batchnorm_and_silu_do_at_every_size(graphs, dtype, tolerance):
    torch.manual_seed(0)
    eager = ConvUnit(16, 16, 1, act="silu")
    torch.nn.init.normal_(eager.bn.weight), torch.nn.init.normal_(eager.bn.bias)
    compiled = copy.deepcopy(eager)
    compiled.compiled = fused_norm.norm_silu
    for images, height, width, mean in (2, 4, 8, 0), (3, 10, 6, 1), (1, 32, 32, 100), (8, 2, 2, 0):
        x, upstream = (torch.randn(images, height, width, 16).permute(0, 3, 1, 2) + m for m in (mean, 0))
        x, results = x.to(dtype).requires_grad_(), []
        for unit, given in (compiled, x), (eager, x.float()):
            y = unit.finish(given)
            gradients = torch.autograd.grad(y, [x, *unit.bn.parameters()], upstream.to(y))
            results.append([each.float() for each in (y, *gradients, *unit.buffers())])
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() <= tolerance * expected.norm()
    assert len(graphs) == 2


def test_a_compiled_run_is_like_an_eager_one_resumes_exactly_and_compiles_before_its_first_step(
    graphs, run, other_run, cli
):
    settings = (
        "max_epoch=1 ema=false print_interval=1 multiscale_interval=1 fixed_size_epochs=0 no_aug_epochs=0"
    )
    settings += " width=0.125 freeze=backbone"
    assert cli(*run.words(settings)).returncode == 0
    keys, loss = list(run.checkpoint("best")["model"]), run.rows("loss")[0]["loss"]

    settings += " compile=true"
    stopped = cli(*run.words(f"{settings} --overwrite", signal_at(1)))
    assert stopped.returncode == 143, stopped.stderr
    assert stopped.stderr.index("faster with compile=false") < stopped.stderr.index("Compiling the")
    at_first = len(graphs)
    assert cli(*run.words(f"{settings} --resume", "pass")).returncode == 0
    assert cli(*other_run.words(settings)).returncode == 0
    run.assert_same_as(other_run)
    assert list(run.checkpoint("best")["model"]) == keys
    assert run.rows("loss")[0]["loss"] == pytest.approx(loss, rel=1e-3)
    assert len({row["height"] for row in run.rows("loss")}) > 1
    assert at_first == len(graphs) == 2


def test_a_network_with_nothing_to_compile_is_told_so(graphs, run, cli):
    result = cli(*run.words("max_epoch=1 batch_size=22 compile=true act=relu"))
    assert result.returncode == 0
    assert "compile=true has no effect" in result.stderr
