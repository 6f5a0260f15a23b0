"""The user's own copy of the `yolox` package, which the stand-ins hide: where it is, and what was changed in it."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from detector.compat.stock import exp as stock
from detector.errors import some_of

_BASE = "exp/yolox_base.py"
_IMAGE_FOLDERS = {"train2017", "val2017", "test2017"}
_NAMES_IN_THE_STOCK_BASE = """CacheDataset COCODataset COCOEvaluator DataLoader InfiniteSampler LRScheduler
MosaicDetection Trainer TrainTransform ValTransform YOLOPAFPN YOLOX YOLOXHead YoloBatchSampler get_local_rank
get_yolox_datadir wait_for_the_master worker_init_reset_seed"""
_VALUES = (ast.Constant, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)


@dataclass(frozen=True)
class Checkout:
    """A folder called `yolox` that holds the package. Its files are only read here, never run."""

    package: Path

    @classmethod
    def find(cls, folders: Iterable[str | Path]) -> Self | None:
        """Return the package in the first of these folders that has one."""
        packages = (Path(folder, "yolox").absolute() for folder in folders)
        return next((cls(package) for package in packages if (package / "__init__.py").is_file()), None)

    @classmethod
    def around(cls, file: Path) -> Self | None:
        """Return the package of the repository that holds this file, or else that of the current folder."""
        return cls.find([*file.resolve().parents, Path()])

    def edited_base(self, stated: Collection[str] = ()) -> str | None:
        """Return a warning if its base experiment differs from the stock one, in other than the `stated` attributes."""
        nodes = self._nodes(_BASE)
        defaults = {name: getattr(stock.Exp, name) for name in dir(stock.Exp)} | {"random_size": None}
        edits = [
            f"{name}={value!r}"
            for name, value in _attributes(nodes).items()
            if name not in stated and value != defaults.get(name, value)
        ]
        edits += _edits_of_methods(nodes)
        if not edits:
            return None
        return (
            f"{self.package / _BASE} is not run, and differs from YOLOX's stock file in {some_of(edits, 10)}. "
            "State in the experiment what it should keep."
        )

    def normalises_pixels(self) -> bool:
        """Return whether its base experiment gives the transforms a mean, as it did until August 2021."""
        return any(isinstance(node, ast.keyword) and node.arg == "rgb_means" for node in self._nodes(_BASE))

    def class_names(self, constant: str) -> tuple[str, ...] | None:
        """Return its COCO_CLASSES or VOC_CLASSES, which users replace with the names of their own data."""
        for target, value in _assignments(self._nodes(f"data/datasets/{constant.lower()}.py")):
            if target == constant and isinstance(value, tuple):
                return value
        return None

    def path_of(self, module: str) -> Path:
        """Return the folder of a package such as "yolox.utils". A module's file is that with ".py"."""
        return self.package.joinpath(*module.split(".")[1:])

    def module_defining(self, name: str, within: str) -> str | None:
        """Return the module that defines `name`: `within` itself, or one inside it if it is a package."""
        definition = re.compile(rf"^((def|class) {re.escape(name)}\b|{re.escape(name)} *=)".encode(), re.M)
        path = self.path_of(within)
        for file in [path.with_suffix(".py"), *sorted(path.rglob("[!_]*.py"))]:
            if file.is_file() and definition.search(file.read_bytes()):
                return ".".join(file.relative_to(self.package.parent).with_suffix("").parts)
        return None

    def _nodes(self, file: str) -> list[ast.AST]:
        try:
            return list(ast.walk(ast.parse((self.package / file).read_bytes())))
        except (OSError, SyntaxError):  # YOLOX could not have run it either.
            return []


def _attributes(nodes: Iterable[ast.AST]) -> dict[str, Any]:
    """Return the plain values that `__init__` gives to attributes."""
    methods = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__")
    assigned = _assignments(statement for method in methods for statement in method.body)
    return {target.removeprefix("self."): value for target, value in assigned if target.startswith("self.")}


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, Any]]:
    """Yield the target and the value of each assignment of literals, or of arithmetic on them. Lists become tuples."""
    for node in nodes:
        if isinstance(node, ast.Assign) and all(isinstance(part, _VALUES) for part in ast.walk(node.value)):
            value = eval(ast.unparse(node.value))  # It holds no name and no call.
            for target in node.targets:
                yield ast.unparse(target), tuple(value) if isinstance(value, list) else value


def _edits_of_methods(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the usual edits of the base's methods: other classes, and other image folders."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("yolox."):
            names = (each.name for each in node.names)
            yield from (
                f"its use of {name}" for name in names if name not in _NAMES_IN_THE_STOCK_BASE.split()
            )
        elif isinstance(node, ast.keyword) and node.arg == "name":
            texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            folders = (text for text in texts if isinstance(text, str) and text not in _IMAGE_FOLDERS)
            yield from (f"the image folder {folder!r}" for folder in folders)
