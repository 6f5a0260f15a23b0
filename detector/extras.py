"""Libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from detector.errors import SettingError


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional library, or raise SettingError with the command that installs it.

    `feature` is what the user asked for, and starts the error's sentence.
    """
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise SettingError(
            f'{feature} needs {package} ({error}). Run `pip install {package}`, or install the extra "{extra}".'
        ) from None
