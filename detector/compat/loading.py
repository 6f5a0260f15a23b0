"""The two ways in: loading an experiment file without knowing whose it is, and running a script written for YOLOX."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from detector.checkpoint.format import NUMPY_SCALARS
from detector.compat import aliases
from detector.compat.file import YoloxFile, running
from detector.compat.methods import experiment_of
from detector.compat.stock import exp as stock
from detector.errors import SettingError
from detector.exp import Exp, get_exp
from detector.exp.loading import experiment_in, run_file


def install() -> None:
    """Make `import yolox` give our stand-ins from here on, so that an inference script or a tracker runs unchanged.

    What has no stand-in, such as ByteTrack's `yolox.tracker`, comes from the `yolox` package on the path, if any.
    """
    aliases.install_for_scripts()
    # Scripts call `torch.load` plainly, which since torch 2.6 refuses the AP that YOLOX stores beside the weights.
    torch.serialization.add_safe_globals(NUMPY_SCALARS)


def load_experiment(path: str | Path, /, **settings: Any) -> Exp:
    """Load the experiment in a file, ours or YOLOX's. `settings` are applied before any of its methods is called.

    Once a YOLOX file is loaded, `import yolox` gives our stand-ins for the rest of the process.
    """
    path = Path(path)
    with ExitStack() as unless_yolox:
        unless_yolox.callback(aliases.install())
        with running(path):
            module = run_file(path)
            found = vars(module).get("Exp")
            kinds = [value for value in vars(module).values() if isinstance(value, type)]
            if found is None and any(issubclass(kind, stock.Exp) for kind in kinds):
                raise SettingError("YOLOX's experiment files must call their class `Exp`.")
            theirs = found() if isinstance(found, type) and issubclass(found, stock.Exp) else None
        if theirs is not None:
            exp = experiment_of(YoloxFile(path, theirs)).update(**settings)
            unless_yolox.pop_all()
            return exp
        saw_stand_ins = aliases.were_imported()
    # One of ours that borrows from an installed YOLOX must get the real thing.
    return (get_exp(path) if saw_stand_ins else experiment_in(module, path)).update(**settings)
