"""YOLO data sets: described by `data.yaml` or Darknet's `obj.data`, or loose beside a file of names."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folder, has_meaning, split_of
from detector.datasets.discovery.layout import Draft, Layout, Request, Source
from detector.datasets.formats.sidecars import Sidecars, arrange, by_folder, label_folders, read_class_names
from detector.datasets.formats.yolo_rows import holds_rows, is_label_file, read_rows
from detector.datasets.index import Index, Record
from detector.datasets.parsing import class_name, peek, read_lines, read_yaml
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

_SUFFIXES = (".yaml", ".yml", ".data")
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml")
_NAMES_KEY = re.compile(r"""\bnames["']?\s*[:=]""")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")

_Names = tuple[str, ...]


@dataclass(frozen=True)
class YoloSource(Source):
    sidecars: Sidecars
    classes: tuple[str, ...] | None
    keypoints: bool = False
    """Whether each row goes on with a pose after its box."""
    local_names: tuple[tuple[Path, _Names], ...] = ()
    """Each label folder's own names, where the folders number the classes differently."""

    @property
    def location(self) -> str:
        return self.sidecars.location

    def read_classes(self) -> Draft:
        return self.read() if self.classes is None else Draft(Index.from_records(self.classes, []), [], [])

    def read(self) -> Draft:
        sheets, origins, watched, problems = self.sidecars.gather(".txt", is_label_file)
        records, highest = [], -1
        for name, file in sheets:
            boxes, labels = self._rows(Path(file)) if file else ([], [])
            records.append(Record(name, (0, 0), boxes, labels, stem(name)))
            highest = max([highest, *labels])
        classes = self.classes or [str(label) for label in range(highest + 1)]
        if self.classes is None:
            problems.append(Problem(Kind.UNNAMED_CLASSES, self.location, "add a classes.txt", len(classes)))
        index = Index.from_records(classes, records)
        return Draft(index, origins, watched, problems, fractions=True, named_by_labels=True)

    def _rows(self, file: Path) -> tuple[list[list[float]], list[int]]:
        names = next((names for folder, names in self.local_names if file.is_relative_to(folder)), None)
        boxes, labels = read_rows(file, names or self.classes, self.keypoints)
        if names and self.classes:
            labels = [self.classes.index(names[label]) for label in labels]
        return boxes, labels


def detect_described(request: Request) -> Layout | None:
    file = _description(request)
    if file is None:
        return None
    settings = _read_settings(file)
    classes = _class_names(file, settings, request.root)
    parts: dict[str, list[Folder | Path]] = {}
    image_dirs, problems = {}, []
    for key in _SPLIT_KEYS:
        split, entries = split_of(key) or key, _strings(file, settings, key)
        if not entries or split in request.annotations:
            continue
        found = [_locate(request.root, entry, *_strings(file, settings, "path")[:1]) for entry in entries]
        if not any(found) and split != "train":  # Exports name splits that they do not hold.
            problems.append(
                Problem(Kind.UNREAD_SPLIT, str(file), f"{key}: no {some_of(entries)}", split=split)
            )
            continue
        if None in found:
            missing = entries[found.index(None)]
            raise DataError(
                f"{file}: {key} names {missing!r}, which is not in {file.parent}. Correct the path."
            )
        parts[split] = [_labels_of(item) if isinstance(item, Folder) else item for item in found if item]
        image_dirs[split] = tuple(item for item in found if isinstance(item, Folder))
    if not request.images:
        request = replace(request, image_dirs={**image_dirs, **request.image_dirs})
    if not parts:
        return detect_loose(request, classes, "kpt_shape" in settings)
    if "val" not in parts and not request.annotations:
        problems += _undescribed(request.root, parts)
    return _layout(request, parts, classes, problems, "kpt_shape" in settings)


def detect_loose(request: Request, classes: _Names | None = None, keypoints: bool = False) -> Layout | None:
    root = request.root
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    folders = label_folders(root, holds_rows)
    if not folders and not any(label_folders(folder, holds_rows) for folder in given):
        return None
    local: dict[Path, _Names] = {}
    if classes is None:
        train_first = sorted([*folders, *given], key=lambda folder: request.split_of(folder.path) != "train")
        classes, local = _loose_names(root, train_first)
    lists = {split_of(key) or key: [file] for key in _SPLIT_KEYS if (file := _list_file(root, key))}
    if "train" in lists:
        return _layout(request, lists, classes, [], keypoints, local)
    parts, problems = by_folder(request, folders)
    return _layout(request, parts, classes, problems, keypoints, local)


def _loose_names(root: Folder, folders: Sequence[Folder]) -> tuple[_Names | None, dict[Path, _Names]]:
    """All the classes, and each folder's own if they differ: the nearest file of names holds for it."""
    # One split's folder may be given alone, with the names beside it.
    top = root.path.parent if has_meaning(root.name) else root.path
    known = {folder.path: folder for folder in (root, *folders)}
    names_in = cache(lambda path: _names_in(known.get(path) or Folder(path)))
    local = {}
    for folder in folders:
        places = [folder.path, *(path for path in folder.path.parents if path.is_relative_to(top))]
        local[folder.path] = next(filter(None, map(names_in, places)), ())
    distinct = [names for names in dict.fromkeys(local.values()) if names]
    if len(distinct) < 2:
        return next(chain(distinct, filter(None, map(_names_in, root.folders))), None), {}
    if unnamed := [path for path, names in local.items() if not names]:
        raise DataError(
            f"{some_of(unnamed, 3)}: no class names, and the other label folders disagree about theirs. "
            "Add a classes.txt there."
        )
    return tuple(dict.fromkeys(chain(*distinct))), local


def _names_in(folder: Folder) -> _Names:
    if file := _names_file(folder):
        return read_class_names(file)
    file = folder.file(*_USUAL_YAML)
    if file and _NAMES_KEY.search(peek(file, 2**16)):
        return _class_names(file, _read_settings(file), folder)
    return ()


def _undescribed(root: Folder, parts: Mapping[str, Sequence[Folder | Path]]) -> list[Problem]:
    """Label folders that the description leaves out. Lists report their own."""
    items = list(chain(*parts.values()))
    if any(isinstance(item, Path) for item in items):
        return []
    return [
        Problem(Kind.UNREAD_LABELS, str(folder.path), "the whole folder")
        for folder in label_folders(root, holds_rows)
        if not any(folder.path.is_relative_to(item.path) for item in items if isinstance(item, Folder))
    ]


def _layout(
    request: Request,
    parts: Mapping[str, Sequence[Folder | Path]],
    classes: tuple[str, ...] | None,
    problems: list[Problem],
    keypoints: bool,
    local_names: Mapping[Path, _Names] | None = None,
) -> Layout:
    innermost_first = tuple(sorted((local_names or {}).items(), reverse=True))
    lists = [
        item
        for part in [*parts.values(), request.annotations.values()]
        for item in part
        if isinstance(item, Path)
    ]
    everywhere = _listed_label_folders(request.root, lists) if lists else []
    sources = {
        split: YoloSource(search, sidecars, classes, keypoints, innermost_first)
        for split, (search, sidecars) in arrange(request, everywhere, parts).items()
    }
    return Layout("YOLO", request.root.path, sources, problems)


def _listed_label_folders(root: Folder, lists: Sequence[Path]) -> list[Folder]:
    """Those in the data set's folder, or else wherever the listed images are."""
    if folders := label_folders(root, holds_rows):
        return folders
    homes = {(file.parent / line).parent for file in lists if file.is_file() for _, line in read_lines(file)}
    return [_labels_of(folder) for home in sorted(homes) if isinstance(folder := _existing(home), Folder)]


def _description(request: Request) -> Path | None:
    if request.file:
        return request.file if request.file.suffix.lower() in _SUFFIXES else None
    if usual := request.root.file(*_USUAL_YAML, "obj.data"):
        return usual
    files = [file for file in request.root.files(*_SUFFIXES) if _NAMES_KEY.search(peek(file, 2**16))]
    if len(files) > 1:
        names = some_of(file.name for file in files)
        raise DataError(
            f"{request.root.path} has several descriptions: {names}. Give one in place of the folder."
        )
    return files[0] if files else None


def _read_settings(file: Path) -> dict[str, Any]:
    """With lower-case keys, since CVAT spells them as its subsets are: `Train`, `Validation`."""
    if file.suffix.lower() != ".data":
        return {key.lower(): value for key, value in read_yaml(file).items()}
    pairs = (line.partition("=") for _, line in read_lines(file))
    settings = {key.strip().lower(): value.strip() for key, _, value in pairs}
    return settings | {"nc": settings.get("classes")}


def _strings(file: Path, settings: Mapping[str, Any], key: str) -> list[str]:
    value = settings.get(key) or []
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise DataError(f"{file}: {key} should be text or a list of texts, with nothing nested in it.")
    return [item.strip() for item in values if key == "names" or item not in ("null", "~")]


def _class_names(file: Path, settings: Mapping[str, Any], root: Folder) -> tuple[str, ...]:
    names = settings.get("names")
    if isinstance(names, dict):
        if set(names) != {str(label) for label in range(len(names))}:
            raise DataError(f"{file}: names should be numbered from 0 without gaps, not {some_of(names)}.")
        names = [names[str(label)] for label in range(len(names))]
    if isinstance(names, list):
        classes = tuple(map(class_name, _strings(file, {"names": names}, "names")))
    else:
        named = _locate(root, names) if names else None
        names_file = named if isinstance(named, Path) else _names_file(root)
        classes = read_class_names(names_file) if names_file else ()
    if not classes:
        raise DataError(f"{file} gives no class names. Add `names`, as a list or as a file beside it.")
    if (stated := _strings(file, settings, "nc")) not in ([], [str(len(classes))]):
        raise DataError(
            f"{file} states {some_of(stated)} classes but names {len(classes)} "
            f"({some_of(map(repr, classes))}). Correct one or the other."
        )
    return classes


def _names_file(folder: Folder) -> Path | None:
    if file := folder.file("classes.txt", "obj.names") or next(folder.files(".names", ".labels"), None):
        return file
    file = folder.file("labels.txt")
    return file if file and not is_label_file(str(file)) else None


def _list_file(root: Folder, key: str) -> Path | None:
    file = root.file(f"{key}.txt")
    return file if file and peek(file) and not is_label_file(str(file)) else None


def _labels_of(images: Folder) -> Folder:
    return images.child(*LABEL_FOLDERS) or images.twin(IMAGE_FOLDERS, LABEL_FOLDERS) or images


def _locate(root: Folder, entry: str, prefix: str = "") -> Folder | Path | None:
    """The folder or file that a description means, though it was written for another place."""
    entry, prefix = entry.replace("\\", "/"), prefix.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    if prefix and (found := _existing(root.path / prefix / entry)):
        return found
    # Roboflow's `../train/images` is inside the data set, whatever else lies beside it.
    if found := _inside(root, parts) or _existing(root.path / entry):
        return found
    split = next(filter(None, map(split_of, reversed(parts[-2:]))), None)
    whole = [*prefix.split("/"), *parts]
    tails = [tail for at in range(len(whole)) if split in (None, split_of(*(tail := whole[at:])[-2:]))]
    # An export without images has only the labels' side of each path.
    without_images = [
        ["labels" if part.lower() in IMAGE_FOLDERS else part for part in tail] for tail in tails
    ]
    return next(filter(None, (_inside(root, tail) for tail in tails + without_images)), None)


def _inside(root: Folder, parts: Sequence[str]) -> Folder | Path | None:
    parent = root.descend(parts[:-1])
    return root.descend(parts) or (parent.file(parts[-1].lower()) if parent else None)


def _existing(path: Path) -> Folder | Path | None:
    try:
        path = Path(os.path.normpath(path))
        return Folder(path) if path.is_dir() else path if path.is_file() else None
    except OSError:  # A name that this system cannot even hold.
        return None
