import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from loguru import logger

import detector
from detector.cli import main
from detector.datasets.synthetic import draw_shapes
from detector.extras import NO_TELEMETRY
from detector.files import cache_folder
from tests.engine.runs import Run, signal_at
from tests.inference.samples import write_checkpoint
from tests.processes import Command

# Some tests import a runtime before the package has turned its telemetry off.
os.environ.update(NO_TELEMETRY)

# The health checks judge by the clock and by chance, so they would fail now and then on a busy machine.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep every test, and every process that it starts, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTOR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell the difference. The processes that tests start do wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # It too refuses a closed file.
        yield


@pytest.fixture(autouse=True)
def own_prelabels(private_cache):
    """The cache remembers pre-labels, and many tests take one model's boxes in the same pictures for true labels."""
    shutil.rmtree(cache_folder() / "prelabels", ignore_errors=True)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DETECTOR_TEST_DATA")
    if not folder:
        pytest.skip("set DETECTOR_TEST_DATA to the folder of real data, weights and golden values")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium. With both programs named, Selenium downloads nothing."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs a browser: apt-get install chromium chromium-driver")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    # Its sandbox does not start as root, nor in most containers. It opens only the tests' own files.
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    """On a slow machine they would turn up among the lines that a test counts."""
    monkeypatch.setattr("detector.progress.SECONDS_BETWEEN_LINES", float("inf"))


@pytest.fixture
def logs():
    """The messages logged during the test."""
    messages = []
    sink = logger.add(lambda line: messages.append(line.record["message"]))
    yield messages
    logger.remove(sink)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path_factory):
    """Run the `detector` command in this process, away from the checkout unless the test has moved already."""
    if Path.cwd() == Path(__file__).parents[1]:
        monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return subprocess.CompletedProcess(words, stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """The `yolox` stand-ins last for a process, so this gives the import system back as it was."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "yolox"]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small drawn data set in COCO's layout."""
    return draw_shapes(tmp_path_factory.mktemp("data") / "shapes", train=22, val=10, size=64, seed=0)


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
    """A finished run, evaluated after its first epoch, at an AP near 0, and after its last, at about 0.5.

    Much shorter runs will not do: BatchNorm's statistics have not settled, and their AP is a matter of rounding.
    The first of xdist's workers to need it trains it. Each gets a copy, since evaluations write into the folder.
    """
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "learnt_once"
    with FileLock(shared.with_suffix(".lock")):
        if not (shared / "done").exists():
            shutil.rmtree(shared, ignore_errors=True)
            learn(shared)
            (shared / "done").touch()
    run = Run(shared / "data", tmp_path_factory.mktemp("learnt"))
    shutil.copytree(shared / run.name, run.folder)
    return run


def learn(root):
    run = Run(draw_shapes(root / "data", train=256, val=32, size=64), root)
    settings = "width=0.125 batch_size=8 max_epoch=20 random_size=2,2 mosaic_prob=0"
    settings += " keep_checkpoints=9 checkpoint_epochs=99"
    first = Command(run.words(f"{settings} eval_interval=1", signal_at(33)), root / "first.log")
    assert first.wait() == 143, first.output
    rest = Command(run.words(f"{settings} eval_interval=99 --resume"), root / "rest.log")
    assert rest.wait(seconds=900) == 0, rest.output


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return detector.load(write_checkpoint(tmp_path_factory.mktemp("small") / "small.pth"), device="cpu")
