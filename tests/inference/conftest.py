import pytest

import detector
from tests.inference.samples import write_checkpoint


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return detector.load(write_checkpoint(tmp_path_factory.mktemp("small") / "small.pth"), device="cpu")
