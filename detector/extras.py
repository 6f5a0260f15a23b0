"""Libraries that only some features need."""

import os
from importlib import import_module
from types import ModuleType

from detector import standalone
from detector.errors import SettingError

NO_TELEMETRY = standalone.NO_TELEMETRY | {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional library, or raise SettingError with the command that installs it.

    `feature` is what the user asked for, and starts the error's sentence.
    """
    package = module.partition(".")[0]
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingError(
            f'{feature} needs {package} ({error}). Run `pip install {package}`, or install the extra "{extra}".'
        ) from None
