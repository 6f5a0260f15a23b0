import pytest

from detector.datasets.synthetic import draw_shapes
from tests.engine.runs import Run
from tests.processes import Command


@pytest.fixture
def run(shapes, tmp_path):
    return Run(shapes, tmp_path)


@pytest.fixture
def other_run(shapes, tmp_path):
    return Run(shapes, tmp_path, "other")


@pytest.fixture(scope="session")
def renamed_shapes(tmp_path_factory):
    """A second data set, in which one class has another name."""
    folder = draw_shapes(tmp_path_factory.mktemp("data") / "renamed", train=10, val=6, size=96, seed=1)
    for path in folder.glob("annotations/*.json"):
        path.write_text(path.read_text().replace('"triangle"', '"<wedge> {0}"'))
    return folder


@pytest.fixture(scope="session")
def learnt(tmp_path_factory):
    """A finished run whose AP is well above 0."""
    root = tmp_path_factory.mktemp("learnt")
    run = Run(draw_shapes(root / "data", train=128, val=24, size=64), root)
    settings = "width=0.125 batch_size=8 max_epoch=8 random_size=2,2 mosaic_prob=0 eval_interval=4 keep_checkpoints=9"
    assert Command(run.words(settings), root / "log").wait() == 0
    return run
