"""YOLO's layouts: described by `data.yaml` or Darknet's `obj.data`, or loose beside a file of names."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from detector.datasets.discovery.draft import SplitReader
from detector.datasets.discovery.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folder, has_meaning, split_of
from detector.datasets.discovery.layout import Layout, Request
from detector.datasets.formats.sidecars import read_class_names
from detector.datasets.formats.yolo import YoloReader, is_label_file
from detector.datasets.formats.yolo_poses import Pose
from detector.datasets.layouts.sidecars import SplitPaths, arrange, by_folder, loose_files
from detector.datasets.parsing import class_name, peek, read_lines, read_yaml
from detector.datasets.problems import Kind, Problem
from detector.datasets.spelling import common_spellings, spelled_as
from detector.errors import DataError, some_of

_SUFFIXES = (".yaml", ".yml", ".data")

_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml")

_NAMES_KEY = re.compile(r"""\bnames["']?\s*[:=]""")

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")

_Names = tuple[str, ...]


def find_yolo(request: Request) -> Layout | None:
    """Find the splits that a description names, or else loose label files."""
    return find_described(request) or _find_loose(request)


def yolo_readers(request: Request, files: Sequence[str], split: str | None) -> dict[str, SplitReader]:
    """Return a reader for some label files of one folder, whose path names `split` or none."""
    search, sidecars = loose_files(request, files, split)
    classes = _loose_names(request.root, sidecars.folders)[0]
    if classes is None:
        raise DataError(f"{sidecars.location} has no classes.txt to say what its class numbers mean.")
    return {split or "train": YoloReader(search, sidecars, classes)}


def find_described(request: Request) -> Layout | None:
    """Find the splits and classes that a `data.yaml` or Darknet's `obj.data` describes."""
    file = _description(request)
    if file is None:
        return None
    settings = _read_settings(file)
    classes = _class_names(file, settings, request.root)
    pose = Pose.among(str(file), settings)
    parts: dict[str, list[Folder | Path]] = {}
    image_dirs, problems = {}, []
    for key in _SPLIT_KEYS:
        split, entries = split_of(key) or key, _strings(file, settings, key)
        if not entries or split in request.annotations:
            continue
        found = [_locate(request.root, entry, *_strings(file, settings, "path")[:1]) for entry in entries]
        if not any(found) and split != "train":  # Exports name splits that they do not hold.
            detail = f"{key}: no {some_of(entries)}"
            problems.append(Problem(Kind.UNREAD_SPLIT, str(file), detail, split=split))
            continue
        if None in found:
            missing = entries[found.index(None)]
            raise DataError(
                f"{file}: {key} names {missing!r}, which is not in {file.parent}. Correct the path."
            )
        parts[split] = [
            _labels_of(item, request.root) if isinstance(item, Folder) else item for item in found if item
        ]
        image_dirs[split] = tuple(item for item in found if isinstance(item, Folder))
    if not request.images:
        request = replace(request, image_dirs={**image_dirs, **request.image_dirs})
    if not parts:
        return _find_loose(request, classes, pose)
    for key in settings.keys() - set(_SPLIT_KEYS):
        usual = get_close_matches(key, _SPLIT_KEYS, n=1, cutoff=0.75)
        if usual and split_of(usual[0]) not in parts:
            detail = f"it has the key {key!r}, where {usual[0]!r} is expected"
            problems.append(Problem(Kind.UNREAD_SPLIT, str(file), detail))
    layout = _layout(request, parts, classes, pose)
    return replace(layout, problems=problems, described_by=f"{file.name} names")


def _find_loose(request: Request, classes: _Names | None = None, pose: Pose | None = None) -> Layout | None:
    """Find folders of label files, split by `train.txt` and the like or else by their names."""
    root = request.root
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    folders = request.inventory.label_folders(root, "YOLO", ".txt")
    if not folders and not any(request.inventory.label_folders(folder, "YOLO", ".txt") for folder in given):
        return None
    local: dict[Path, _Names] = {}
    if classes is None:
        train_first = sorted([*folders, *given], key=lambda folder: request.split_of(folder.path) != "train")
        classes, local = _loose_names(root, train_first)
    lists = {split_of(key) or key: [file] for key in _SPLIT_KEYS if (file := _list_file(root, key))}
    if "train" in lists:
        layout = _layout(request, lists, classes, pose, local)
        return replace(layout, described_by="the lists of names make up")
    return _layout(request, by_folder(request, folders), classes, pose, local)


def _loose_names(root: Folder, folders: Sequence[Folder]) -> tuple[_Names | None, dict[Path, _Names]]:
    """Return all the classes, and each folder's own if they differ. The nearest file of names holds."""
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
    classes = tuple(dict.fromkeys(common_spellings(distinct).values()))
    return classes, {path: tuple(spelled_as(names, classes)) for path, names in local.items()}


def _names_in(folder: Folder) -> _Names:
    if file := _names_file(folder):
        return read_class_names(file)
    file = folder.file(*_USUAL_YAML)
    if file and _NAMES_KEY.search(peek(file, 2**16)):
        return _class_names(file, _read_settings(file), folder)
    return ()


def _layout(
    request: Request,
    parts: SplitPaths,
    classes: tuple[str, ...] | None,
    pose: Pose | None,
    local_names: Mapping[Path, _Names] | None = None,
) -> Layout:
    innermost_first = tuple(sorted((local_names or {}).items(), reverse=True))
    lists = [item for item in chain(*parts.values(), request.annotations.values()) if isinstance(item, Path)]
    everywhere = _listed_label_folders(request, lists) if lists else []
    reader = partial(YoloReader, classes=classes, pose=pose, local_names=innermost_first)
    return Layout("YOLO", request.root.path, arrange(request, everywhere, parts, reader))


def _listed_label_folders(request: Request, lists: Sequence[Path]) -> list[Folder]:
    """Return the label folders in the dataset's folder, or else those beside the listed images."""
    if folders := request.inventory.label_folders(request.root, "YOLO", ".txt"):
        return folders
    homes = {(file.parent / line).parent for file in lists if file.is_file() for _, line in read_lines(file)}
    existing = map(_existing, sorted(homes))
    return [_labels_of(folder, request.root) for folder in existing if isinstance(folder, Folder)]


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
    """Read a description, with keys in lower case: CVAT spells them as its subsets, such as `Train`."""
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
        other_keys = settings.keys() - {"names"}
        close = get_close_matches("names", other_keys, n=1) or settings.keys() & {"classes", "labels"}
        hint = "".join(f" It has the key {key!r}." for key in close if file.suffix != ".data")
        raise DataError(f"{file} gives no class names.{hint} Add `names`, as a list or as a file beside it.")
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


def _labels_of(images: Folder, root: Folder) -> Folder:
    return images.child(*LABEL_FOLDERS) or images.twin(IMAGE_FOLDERS, LABEL_FOLDERS, root) or images


def _locate(root: Folder, entry: str, prefix: str = "") -> Folder | Path | None:
    """Find the folder or file that a description means, though it was written for another place."""
    entry, prefix = entry.replace("\\", "/"), prefix.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    if prefix and (found := _existing(root.path / prefix / entry)):
        return found
    # Roboflow's `../train/images` is inside the dataset, whatever else lies beside it.
    if found := _inside(root, parts) or _existing(root.path / entry):
        return found
    split = next(filter(None, map(split_of, reversed(parts[-2:]))), None)
    whole = [*prefix.split("/"), *parts]
    tails = [whole[at:] for at in range(len(whole)) if split in (None, split_of(*whole[at:][-2:]))]
    # An export without images has only the labels' side of each path.
    tails += [["labels" if part.lower() in IMAGE_FOLDERS else part for part in tail] for tail in tails]
    return next(filter(None, (_inside(root, tail) for tail in tails)), None)


def _inside(root: Folder, parts: Sequence[str]) -> Folder | Path | None:
    parent = root.descend(parts[:-1])
    return root.descend(parts) or (parent.file(parts[-1].lower()) if parent else None)


def _existing(path: Path) -> Folder | Path | None:
    try:
        path = Path(os.path.normpath(path))
        if path.is_dir():
            return Folder(path)
        return path if path.is_file() else None
    except OSError:  # A name that this system cannot even hold.
        return None
