"""The user's own copy of the `yolox` package, which the stand-ins hide: where it is, and what it defines."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_BASE = "exp/yolox_base.py"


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

    def base_is_not_run(self) -> str:
        """Return the notice that edits to its base experiment do not apply."""
        return f"{self.package / _BASE} is not run. If you edited it, state in the experiment what it should keep."

    def class_names(self, constant: str) -> tuple[str, ...] | None:
        """Return its COCO_CLASSES or VOC_CLASSES, which users replace with the names of their own data."""
        with suppress(SyntaxError, ValueError):
            for node in ast.parse(self._source(f"data/datasets/{constant.lower()}.py")).body:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == constant:
                    names = ast.literal_eval(node.value)
                    return tuple(names) if isinstance(names, tuple | list) else None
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

    def _source(self, file: str) -> bytes:
        return path.read_bytes() if (path := self.package / file).is_file() else b""
