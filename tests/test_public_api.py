"""The promise that a program written against one release works in every later one.

`public_api.txt` may gain lines, and a signature may gain arguments with defaults at its end. Nothing else in it may
change. `python -m tests.test_public_api` prints what it should hold.
"""

import argparse
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import detector
from detector.cli.dispatch import COMMANDS
from detector.exp import Exp
from detector.exp.settings import TYPES

ROOT = Path(__file__).parents[1]


def public_names():
    found = [each.name for each in pkgutil.walk_packages(detector.__path__, "detector.")]
    modules = [detector, *(import_module(name) for name in found if not name.endswith("__main__"))]
    return {module: module.__all__ for module in modules if getattr(module, "__all__", None)}


def signature(function):
    """Without annotations, and with defaults that read the same in every process."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(bare)))


def surface():
    for module, names in public_names().items():
        for name in names:
            value = getattr(module, name)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            # How to call a Detector is promised, but not how to build one.
            called = None if is_error else value.__call__ if name == "Detector" else value
            yield f"{module.__name__}.{name}{signature(called)}"
    for kind in (Exp, detector.Callback):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                yield f"{kind.__name__}.{name}{signature(method)}"
    for name in sorted(TYPES):
        yield f"setting {name}={getattr(Exp, name)!r}"
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"detector.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            yield f"detector {command} {' '.join(action.option_strings) or action.dest.upper()}"


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == (ROOT / "tests/public_api.txt").read_text(encoding="utf-8").splitlines()


def test_one_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(detector[\w.]*)` \|([^|]*)\|", page, re.MULTILINE)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    assert listed == {module.__name__: set(names) for module, names in public_names().items()}


if __name__ == "__main__":
    print(*surface(), sep="\n")
