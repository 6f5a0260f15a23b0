import pytest

from detector.datasets.synthetic import draw_shapes
from tests.engine.runs import Run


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
