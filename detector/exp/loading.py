"""Getting an experiment from a preset's name or a Python file."""

import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import cloudpickle

from detector.errors import SettingError, UsageError, did_you_mean
from detector.exp.experiment import Exp
from detector.exp.presets import PRESETS
from detector.exp.settings import normalize, warn_about_misspellings

_OTHER_NAMES = {"yolov3": "darknet53", "darknet": "darknet53"}
_FOR_YOLOX = "it is written for YOLOX. Load it with detector.compat.load_experiment."


def get_exp(exp_file: str | Path | None = None, name: str | None = None) -> Exp:
    """Return the experiment in a Python file, or the preset with a name such as "yolox-s"."""
    if exp_file is not None and name is None:
        return _from_file(Path(exp_file))
    if name is not None and exp_file is None:
        return _from_preset(name)
    raise SettingError(
        "Give either exp_file, such as exps/finetune.py, or the name of a preset, such as yolox-s."
    )


def _from_preset(name: str) -> Exp:
    short = re.sub("^yolox[-_]?", "", name.lower())
    short = _OTHER_NAMES.get(short, short)
    if short not in PRESETS:
        names = [f"yolox-{preset}" for preset in PRESETS]
        raise SettingError(
            f"There is no preset {name!r}.{did_you_mean(name, names)} All: {', '.join(names)}."
        )
    return PRESETS[short]().update(exp_name=f"yolox_{short}")


def _from_file(path: Path) -> Exp:
    with blaming(path):
        try:
            module = run_file(path)
        except ModuleNotFoundError as error:
            if error.name != "yolox":
                raise
            raise SettingError(_FOR_YOLOX) from None
    return experiment_in(module, path)


def run_file(path: Path) -> ModuleType:
    """Run an experiment file, and return it as a module."""
    path = path.resolve()
    # The folder stays on the path, for siblings that are imported inside methods or by spawned workers.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # A name of its own, so that an experiment called `test.py` or `json.py` shadows nothing.
    module = ModuleType(f"detector_exp_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # A spawned worker could not import it.
    # Compiled afresh: cached bytecode misses an edit that keeps the file's size within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def experiment_in(module: ModuleType, path: Path) -> Exp:
    """Create and check the experiment of a file that has been run."""
    own = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Exp) and value.__module__ == module.__name__
    }
    with blaming(path):
        if not own and hasattr(vars(module).get("Exp"), "get_data_loader"):
            raise SettingError(_FOR_YOLOX)
        if "Exp" not in own and len(own) != 1:
            raise SettingError(
                "it must define one subclass of detector.exp.Exp, or call the one to use `Exp`."
            )
        exp = own.get("Exp", next(iter(own.values())))()
        normalize(exp)
    warn_about_misspellings(exp, path)
    exp.exp_name = exp.exp_name or path.stem
    return exp


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Report whatever goes wrong inside as a mistake in this experiment file, with its line."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{_where(error, path)}: {error}") from None
    except Exception as error:
        if not path.is_file():
            raise SettingError(f"There is no experiment file {path}.") from None
        raise SettingError(f"{_where(error, path)}: {type(error).__name__}: {error}") from error


def _where(error: Exception, path: Path) -> str:
    """The innermost line of the user's own files."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    folder = path.resolve().parent
    own = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent == folder]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else str(path)
