"""The experiment object of a YOLOX file: what it states, and running its code."""

import ast
import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from loguru import logger

from detector.compat.checkout import Checkout
from detector.compat.stock import exp as stock
from detector.errors import SettingError
from detector.exp.loading import blaming

_KEPT_BY_HOOKS = ("model", "optimizer", "dataset")
_STOCK = stock.Exp.__mro__


@contextmanager
def running(path: Path) -> Iterator[None]:
    """Wrap any of the file's code, so that its errors name the file and a missing stand-in is explained."""
    with blaming(path):
        try:
            yield
        except ImportError as error:
            if (error.name or "").partition(".")[0] != "yolox":
                raise
            raise SettingError(
                f"{str(error).partition(' (')[0]}. It has no stand-in; docs/migration.md lists those that do, "
                "and what to use instead. If the experiment does not use it, remove the import. If a fork added "
                "it to YOLOX, move it into a file beside the experiment."
            ).with_traceback(error.__traceback__) from None


class YoloxFile:
    """A YOLOX experiment file, with the `Exp` object that it defines."""

    def __init__(self, path: Path, exp: stock.Exp) -> None:
        self.path, self.exp = path, exp
        self.checkout = Checkout.around(path)
        self._at_first = {name: value for name, value in vars(exp).items() if name in _KEPT_BY_HOOKS}
        self._warned: set[str] = set()

    def copy(self) -> Self:
        """Return a copy whose attributes can be assigned without changing this one's."""
        twin = copy.copy(self)
        twin.exp = copy.copy(self.exp)
        return twin

    def overrides(self, *hooks: str) -> bool:
        """Return whether the file replaces any of these methods."""
        return any(
            getattr(getattr(self.exp, hook), "__func__", None) is not getattr(stock.Exp, hook)
            for hook in hooks
        )

    def stated(self) -> dict[str, Any]:
        """Return the attributes that the file sets, as opposed to YOLOX's defaults."""
        scopes = [self.exp, *(kind for kind in type(self.exp).__mro__ if kind not in _STOCK)]
        names = (name for scope in scopes for name in vars(scope) if not name.startswith("_"))
        is_data = (name for name in names if name not in _KEPT_BY_HOOKS and hasattr(self.exp, name))
        with running(self.path):  # A property is code.
            return {name: value for name in is_data if not callable(value := getattr(self.exp, name))}

    @cached_property
    def names_read(self) -> set[str]:
        """The attributes that the files of its classes may read, as such or by name as in `getattr(self, "name")`."""
        nodes = self._syntax()
        read = {
            node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
        }
        return read | {str(node.value) for node in nodes if isinstance(node, ast.Constant)}

    @cached_property
    def helpers(self) -> set[str]:
        """The attributes of `self` that its methods use, other than those methods that our experiments have."""
        methods = (
            n for n in self._syntax() if isinstance(n, ast.FunctionDef) and n.name not in stock.OUR_METHODS
        )
        used = (node for method in methods for node in ast.walk(method) if isinstance(node, ast.Attribute))
        return {node.attr for node in used if ast.unparse(node.value) == "self"}

    def _syntax(self) -> list[ast.AST]:
        """Return every node of the files of its classes."""
        kinds = (kind for kind in type(self.exp).__mro__ if kind not in _STOCK)
        files = {getattr(sys.modules.get(kind.__module__), "__file__", "") for kind in kinds}
        return [node for file in filter(None, files) for node in ast.walk(ast.parse(Path(file).read_bytes()))]

    def bare_exp(self) -> stock.Exp:
        """Return a copy of its experiment without the model, optimiser and dataset that its hooks keep."""
        bare = copy.copy(self.exp)
        for name in _KEPT_BY_HOOKS:
            vars(bare).pop(name, None)
        return bare

    def assign(self, name: str, value: Any) -> None:
        """Set an attribute of the file's experiment."""
        with running(self.path):  # A property may refuse.
            setattr(self.exp, name, value)

    def builds(self, name: str, *hooks: str) -> bool:
        """Return whether the file builds its own model, optimizer or dataset: in these hooks, or in `__init__`."""
        return self.overrides(*hooks) or self._at_first.get(name) is not None

    def forget(self, name: str) -> None:
        """Drop what a hook has kept under this name, so that its next call builds a fresh one."""
        vars(self.exp).pop(name, None)
        if name in self._at_first:
            setattr(self.exp, name, self._at_first[name])

    @contextmanager
    def seeing(self, values: Mapping[str, Any]) -> Iterator[stock.Exp]:
        """Give the experiment these attributes while the block runs its code."""
        attributes = vars(self.exp)
        before = {name: attributes[name] for name in values if name in attributes}
        attributes.update(values)
        try:
            with running(self.path):
                yield self.exp
        finally:
            for name, value in values.items():
                if attributes.get(name) is value:
                    del attributes[name]
                    attributes.update({name: before[name]} if name in before else {})

    def warn(self, message: str) -> None:
        """Log a warning about the file, once for each message."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(f"{self.path}: {message}")


def additions(thing: object, kind: type) -> list[str]:
    """Return the methods that a subclass of a stand-in adds or replaces, `__init__` apart."""
    own = [each for each in type(thing).__mro__ if each not in kind.__mro__ and not _is_ours(each)]
    return [
        name for each in own for name, value in vars(each).items() if callable(value) and name != "__init__"
    ]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("detector.")
