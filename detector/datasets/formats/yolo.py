"""YOLO datasets: described by `data.yaml` or Darknet's `obj.data`, or loose beside a file of names."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from detector.boxes import to_centres
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folder, has_meaning, split_of
from detector.datasets.discovery.layout import Draft, Layout, Request, SplitReader
from detector.datasets.discovery.signatures import format_of, identify
from detector.datasets.formats.output import OutputSplit, format_number, write_file
from detector.datasets.formats.shapes import Corners, around_centre, around_points
from detector.datasets.formats.sidecars import (
    Sidecars,
    SplitPaths,
    arrange,
    by_folder,
    label_folders,
    loose_files,
    read_class_names,
)
from detector.datasets.index import Dataset, Index, Record, base_name
from detector.datasets.parsing import class_name, number, peek, read_lines, read_yaml
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

MAX_UNNAMED_CLASSES = 10_000

_FILES_SAMPLED = 50
_NOT_LABELS = re.compile(r"(classes|labels|readme.*|licen[sc]e|train|trainval|val|valid|test)\.txt", re.I)
_SUFFIXES = (".yaml", ".yml", ".data")
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml")
_NAMES_KEY = re.compile(r"""\bnames["']?\s*[:=]""")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")

_Names = tuple[str, ...]


@dataclass(frozen=True)
class YoloReader(SplitReader):
    """Reads the label files of one split: a row for each object, with its class and a normalised box."""

    sidecars: Sidecars
    classes: tuple[str, ...] | None
    keypoints: bool = False
    """Whether each row goes on with a pose after its box."""
    local_names: tuple[tuple[Path, _Names], ...] = ()
    """Each label folder's own names, where the folders number the classes differently."""

    @property
    def location(self) -> str:
        """The split's lists or folders."""
        return self.sidecars.location

    @property
    def place(self) -> Path:
        """The split's first list or folder."""
        return self.sidecars.place

    def label_files(self) -> Sequence[str]:
        """Return the split's label files."""
        return self.sidecars.gather(".txt", _is_label_file).origins

    def read_classes(self) -> Draft:
        """Return the declared classes. Without any, the label files must be read to count them."""
        return self.read() if self.classes is None else Draft(Index.from_records(self.classes, []), [], [])

    def read(self) -> Draft:
        """Read every file's rows. Boxes stay fractions until the images' sizes are known."""
        entries, origins, watched = self.sidecars.gather(".txt", _is_label_file)
        problems, keypoints = [], self.keypoints
        if not keypoints and _look_like_poses([file for _, file in entries if file]):
            keypoints = True
            problems.append(Problem(Kind.POSE_ROWS, self.location, "state kpt_shape in data.yaml"))
        records, highest = [], -1
        for name, file in entries:
            try:
                boxes, labels = self._rows(Path(file), keypoints) if file else ([], [])
            except DataError as error:
                if not (other := identify(Path(file or ""))) or not other.remedy:
                    raise
                raise DataError(f"{error} If the file is {other.name}, {other.remedy}.") from None
            records.append(Record(name, (0, 0), boxes, labels, stem(name)))
            highest = max([highest, *labels])
        classes = self.classes or [str(label) for label in range(highest + 1)]
        if self.classes is None:
            problems.append(Problem(Kind.UNNAMED_CLASSES, self.location, "add a classes.txt", len(classes)))
        index = Index.from_records(classes, records)
        # Notepad adds a suffix to a name that was typed with one.
        aliases = {
            i: name.removesuffix(".txt") for i, (name, _) in enumerate(entries) if name.endswith(".txt.txt")
        }
        return Draft(
            index,
            origins,
            watched,
            problems,
            aliases,
            normalized=True,
            named_by_labels=True,
            written_with_sides=True,
        )

    def _rows(self, file: Path, keypoints: bool) -> tuple[list[list[float]], list[int]]:
        """Return a label file's corners, as fractions of the image's size, and its labels."""
        if file.parts[-2:] in (("gt", "gt.txt"), ("det", "det.txt")):
            raise DataError(f"{file} is in MOTChallenge's text format, which is not read. Export it as COCO.")
        local = next((names for folder, names in self.local_names if file.is_relative_to(folder)), None)
        boxes, labels = [], []
        for line_number, line in read_lines(file):
            where = f"{file}, line {line_number}"
            label, *values = _numbers(line, where)
            boxes.append(_corners(values[:4] if keypoints or _is_pose(values) else values, where))
            labels.append(_label(label, local or self.classes, where))
        if local and self.classes:
            labels = [self.classes.index(local[label]) for label in labels]
        return boxes, labels


def find_layout(request: Request) -> Layout | None:
    """Find the splits that a description names, or else loose label files."""
    return find_described(request) or _find_loose(request)


def readers(request: Request, files: Sequence[str], split: str | None) -> dict[str, SplitReader]:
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
        return _find_loose(request, classes, "kpt_shape" in settings)
    for key in settings.keys() - set(_SPLIT_KEYS):
        usual = get_close_matches(key, _SPLIT_KEYS, n=1, cutoff=0.75)
        if usual and split_of(usual[0]) not in parts:
            problems.append(
                Problem(
                    Kind.UNREAD_SPLIT, str(file), f"it has the key {key!r}, where {usual[0]!r} is expected"
                )
            )
    layout = _layout(request, parts, classes, "kpt_shape" in settings)
    return replace(layout, problems=problems, described_by=f"{file.name} names")


def _find_loose(request: Request, classes: _Names | None = None, keypoints: bool = False) -> Layout | None:
    """Find folders of label files, split by `train.txt` and the like or else by their names."""
    root = request.root
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    folders = label_folders(root, _holds_rows)
    if not folders and not any(label_folders(folder, _holds_rows) for folder in given):
        return None
    local: dict[Path, _Names] = {}
    if classes is None:
        train_first = sorted([*folders, *given], key=lambda folder: request.split_of(folder.path) != "train")
        classes, local = _loose_names(root, train_first)
    lists = {split_of(key) or key: [file] for key in _SPLIT_KEYS if (file := _list_file(root, key))}
    if "train" in lists:
        layout = _layout(request, lists, classes, keypoints, local)
        return replace(layout, described_by="the lists of names make up")
    return _layout(request, by_folder(request, folders), classes, keypoints, local)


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
    return tuple(dict.fromkeys(chain(*distinct))), local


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
    keypoints: bool,
    local_names: Mapping[Path, _Names] | None = None,
) -> Layout:
    innermost_first = tuple(sorted((local_names or {}).items(), reverse=True))
    lists = [item for item in chain(*parts.values(), request.annotations.values()) if isinstance(item, Path)]
    everywhere = _listed_label_folders(request.root, lists) if lists else []
    reader = partial(YoloReader, classes=classes, keypoints=keypoints, local_names=innermost_first)
    return Layout("YOLO", request.root.path, arrange(request, everywhere, parts, reader))


def _listed_label_folders(root: Folder, lists: Sequence[Path]) -> list[Folder]:
    """Return the label folders in the dataset's folder, or else those beside the listed images."""
    if folders := label_folders(root, _holds_rows):
        return folders
    homes = {(file.parent / line).parent for file in lists if file.is_file() for _, line in read_lines(file)}
    return [
        _labels_of(folder, root) for home in sorted(homes) if isinstance(folder := _existing(home), Folder)
    ]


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
        close = get_close_matches("names", settings.keys() - {"names"}, n=1) or settings.keys() & {
            "classes",
            "labels",
        }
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
    return file if file and not _is_label_file(str(file)) else None


def _list_file(root: Folder, key: str) -> Path | None:
    file = root.file(f"{key}.txt")
    return file if file and peek(file) and not _is_label_file(str(file)) else None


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


def _holds_rows(folder: Folder) -> bool:
    return any(format_of(file) == "YOLO" for file in folder.files(".txt"))


def _is_label_file(file: str) -> bool:
    """Tell labels from the lists and notes among them, though an image may be called test.jpg."""
    return not _NOT_LABELS.fullmatch(base_name(file)) or format_of(Path(file)) == "YOLO"


def _numbers(line: str, where: str) -> list[float]:
    try:
        return [float(word) for word in line.split()]
    except ValueError:
        words = line.partition("#")[0].replace(";", " ").split()
        if len(words) < 5 or words[0].endswith(","):  # Commas between the numbers, not in them.
            words = " ".join(words).replace(",", " ").split()
        return [number(word, where) for word in words or [line]]


def _is_pose(values: list[float]) -> bool:
    """Tell whether a box is followed by x, y and visibility for each keypoint. No polygon holds a 2."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}


def _look_like_poses(files: Sequence[str]) -> bool:
    """Tell from a sample of the files whether rows are a box and keypoints, though they could be polygons.

    Poses all have one length, and their points lie in the box. A polygon's points may happen to as well,
    but then so does its second point, which in a pose is the box's width and height.
    """
    rows = []
    for file in files[:: len(files) // _FILES_SAMPLED + 1]:
        with suppress(DataError):  # Reading it will say what is wrong.
            rows += [_numbers(line, file)[1:] for _, line in read_lines(Path(file))]
    rows = [row for row in rows if len(row) > 5 and not _is_pose(row)]
    if len({len(row) for row in rows}) != 1:
        return False
    values = np.array(rows).clip(-9, 9)
    centres, halves = values[:, None, :2], values[:, None, 2:4] / 2 + 0.01

    def in_box(points: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.all(np.abs(points - centres) <= halves * 1.2, axis=2)

    if in_box(values[:, None, 2:4]).mean() > 0.75:
        return False
    in_image = (np.abs(centres - 0.5) + halves <= 0.53).all(axis=(1, 2))
    for step in (2, 3):
        if (values.shape[1] - 4) % step == 0:
            points = values[:, 4:].reshape(len(rows), -1, step)[..., :2]
            is_absent = (points <= 0).all(axis=2)
            if (in_image & (in_box(points) | is_absent).all(axis=1)).mean() >= 0.8:
                return True
    return False


def _corners(values: list[float], where: str) -> Corners:
    if len(values) == 4:
        corners, (width, height) = around_centre(*values), values[2:]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = around_points(values[::2], values[1::2])
        width, height = corners[2] - corners[0], corners[3] - corners[1]
    else:
        hint = " The extra one may be a confidence or a track id; remove it." if len(values) == 5 else ""
        if len(values) > 5 and len(values) % 3 == 1:
            hint = " If keypoints follow the box, state kpt_shape in data.yaml."
        raise DataError(
            f"{where} has {len(values) + 1} numbers. A row is a class and then centre x, centre y, width "
            f"and height, or a polygon's points.{hint}"
        )
    if math.isfinite(width + height) and (min(width, height) > 1.5 or max(width, height) > 4):
        raise DataError(
            f"{where} looks like pixels: its box measures {width:g} × {height:g}, where YOLO expects shares "
            "of the image, 0 to 1. Divide by the image's width and height."
        )
    return corners


def _label(value: float, classes: tuple[str, ...] | None, where: str) -> int:
    limit = MAX_UNNAMED_CLASSES if classes is None else len(classes)
    if value.is_integer() and 0 <= value < limit:
        return int(value)
    named = f" ({some_of(map(repr, classes))})" if classes else ""
    raise DataError(
        f"{where} has class {value:g}, but classes are whole numbers from 0 to {limit - 1}{named}. "
        "Correct the row, or add the class to the names."
    )


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write `data.yaml` and a label file for each image. A row has no place for a score."""
    folders = {split.name or "train": split.image_folder for split in splits}
    description = folders | {"names": dict(enumerate(dataset.classes))}
    write_file(out / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
    for split in splits:
        index = split.index
        for i, name in enumerate(split.file_names):
            corners = (index.boxes[index.rows(i)] / index.sizes[i, [1, 0, 1, 0]]).clip(0, 1)
            rows = zip(index.labels[index.rows(i)].tolist(), to_centres(corners).tolist(), strict=True)
            lines = (f"{label} {' '.join(format_number(value, 9) for value in box)}\n" for label, box in rows)
            write_file(out / "labels" / split.name / f"{stem(name)}.txt", "".join(lines))
