import subprocess
import sys

import pytest

import detector
from detector.exp import Exp
from tests.inference.samples import write_checkpoint, write_picture

LIGHT = """
import sys, detector
from detector.cli import main
try:
    main(["--help"])
except SystemExit:
    assert "load" in dir(detector)
    assert not {"torch", "cv2"} & sys.modules.keys()
    assert detector.Detections
    assert "torch" not in sys.modules
"""

# What the libraries do when they are imported is theirs, so they come first.
UNOBTRUSIVE = """
import importlib, logging, multiprocessing, os, pickle, pkgutil, random, signal, sys, threading, warnings
import cv2, matplotlib.figure, numpy, PIL.Image, rich.progress, torch, torch.utils.tensorboard, torchvision
from loguru import logger

warnings.filterwarnings("ignore", "Please use the new API")  # torch 2.9, on being asked below about TF32.

def state():
    return {
        "logging": (logging.root.level, logging.root.handlers[:], logging.root.manager.disable, repr(logger)),
        "warnings": warnings.filters[:],
        "environment": (dict(os.environ), os.getcwd(), sys.path[:], "yolox" in sys.modules),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, [signal.getsignal(n) for n in signal.valid_signals()]),
        "threads": (torch.get_num_threads(), cv2.getNumThreads(), threading.active_count()),
        "random": (random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()),
        "torch": (torch.is_grad_enabled(), torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()),
        "others": (PIL.Image.MAX_IMAGE_PIXELS, repr(matplotlib.rcParams), multiprocessing.get_start_method(True)),
    }

before = state()
import detector
for module in pkgutil.iter_modules(detector.__path__, "detector."):
    if module.ispkg:
        importlib.import_module(module.name)
[getattr(detector, name) for name in detector.__all__]
assert len(detector.load(sys.argv[1])(sys.argv[2], tile=64))
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
"""


def run_python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False
    )


def test_the_top_level_names():
    assert all(getattr(detector, name).__name__ == name for name in detector.__all__ if name != "__version__")
    with pytest.raises(AttributeError, match="predict"):
        _ = detector.predict


def test_the_package_and_its_help_do_without_torch():
    result = run_python(LIGHT)
    assert result.returncode == 0, result.stderr
    assert "predict" in result.stdout, result.stderr


def test_importing_loading_and_calling_change_no_global_state_and_say_nothing(tmp_path):
    result = run_python(UNOBTRUSIVE, write_checkpoint(tmp_path / "m.pth"), write_picture(tmp_path / "a.jpg"))
    assert result.returncode == 0
    assert result.stdout + result.stderr == ""


def test_train_evaluate_and_load_fit_together(shapes, tmp_path):
    machine = {"num_threads": 1, "data_num_workers": 0, "device": "cpu"}
    model = {"width": 0.0625, "depth": 0.33, "input_size": 64, "random_size": (2, 2)}
    run = {"data_dir": shapes, "output_dir": tmp_path, "max_epoch": 1, "batch_size": 8, "report": False}
    best = detector.train(Exp().update(**machine, **model, **run)) / "best_ckpt.pth"
    results = detector.evaluate(Exp().update(**machine), best)
    exp = Exp()
    loaded = detector.load(best, exp, confidence=0)
    assert vars(exp) == {}
    assert loaded.classes == tuple(results.to_json()["per_class"])
    assert loaded.size == (64, 64)
    assert len(loaded(write_picture(tmp_path / "a.jpg"))) > 0
