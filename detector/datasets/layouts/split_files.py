"""The layouts of COCO and CVAT, which keep a split in one file."""

import re
from itertools import islice
from pathlib import Path

from detector.datasets.discovery.folders import LABEL_FOLDERS, MAX_SET_FILES, Folder, split_of
from detector.datasets.discovery.inventory import Inventory
from detector.datasets.discovery.layout import Layout, Request
from detector.datasets.discovery.signatures import UNKNOWN
from detector.datasets.formats.coco import CocoReader
from detector.datasets.formats.cvat import CvatReader
from detector.datasets.parsing import peek, read_text

TASKS_WITHOUT_BOXES = ("captions", "image_info")
KEYPOINTS = "person_keypoints"

_USUAL_NAME = re.compile(r"^instances|\.coco\.json$", re.IGNORECASE)

_OTHER_TASK = re.compile(r"captions|person_keypoints|image_info|stuff|panoptic|labels", re.IGNORECASE)

_TELLING_KEY = re.compile(r'"(images|annotations)"\s*:\s*\[')
_SUBSET = re.compile(r"""\ssubset=["']([^"'<]*)""")


def find_coco(request: Request) -> Layout | None:
    """Find a COCO file for each split."""
    if any(file.suffix.lower() != ".json" for file in (request.file, *request.annotations.values()) if file):
        return None
    files = [request.file] if request.file else _coco_files(request.inventory, request.for_keypoints)
    readers = []
    for split, own_files in request.assign(files).items():
        for file in own_files:
            own_name = file.stem.partition("instances_")[2] or file.stem.partition(f"{KEYPOINTS}_")[2]
            subset = file.stem if split_of(file.stem) else request.split_of(file) or own_name
            search = request.search(split, [request.root.at(file.parent)], subset)
            readers.append((split, CocoReader(search, file)))
    return request.layout("COCO", readers)


def find_cvat(request: Request) -> Layout | None:
    """Find the CVAT files, and which of a project's subsets make up each split."""
    given = [file for file in (request.file, *request.annotations.values()) if file]
    if not all(request.inventory.format_of(file) == "CVAT" for file in given):
        return None
    root = request.root
    folders = [root, root.child(*LABEL_FOLDERS), *(f for f in root.folders if split_of(f.name))]
    beside = [file for folder in folders if folder for file in islice(folder.files(".xml"), MAX_SET_FILES)]
    found = (file for file in beside if request.inventory.format_of(file) == "CVAT")
    files = request.assign([request.file] if request.file else list(found))
    readers = []
    for default, file in ((split, file) for split, some in files.items() for file in some):
        subsets = [] if default in request.annotations else sorted(set(_SUBSET.findall(read_text(file))))
        named = {split: subset for subset in subsets if (split := split_of(subset))}
        if not named or not all(map(split_of, subsets)):
            own = [subset for subset in subsets if (split_of(subset) or default) == default]
            around = request.split_of(file) if len(subsets) < 2 else None
            named[default] = around or (own[0] if len(own) == 1 else "")
        for split, subset in named.items():
            if split == default or split not in files:
                search = request.search(split, [Folder(file.parent)], subset)
                readers.append((split, CvatReader(search, file, split if subsets else None, default)))
    return request.layout("CVAT", readers)


def other_task(file: Path) -> str:
    """Return the task of a file that COCO ships beside its instances, such as "captions", or nothing."""
    task = _OTHER_TASK.match(file.name)
    return task[0].lower() if task and task[0].lower() != "labels" else ""


def looks_like_coco(file: Path) -> bool:
    """Tell whether a file holds COCO annotations, from its name or its first megabyte.

    A file with one of the usual names counts even if it is broken, so that reading it says how.
    """
    start = peek(file, 2**20)
    return not start.startswith("[") and bool(_USUAL_NAME.search(file.name) or _TELLING_KEY.search(start))


def _coco_files(inventory: Inventory, for_keypoints: bool) -> list[Path]:
    def is_coco(file: Path) -> bool:
        return inventory.format_of(file) in ("COCO", UNKNOWN.name, "") and looks_like_coco(file)

    root = inventory.root
    tops = [root, *(folder for folder in root.folders if split_of(folder.name))]

    def look_in(folders: list[Folder | None]) -> list[Path]:
        files = [file for folder in folders if folder for file in folder.files(".json")]
        if for_keypoints and (poses := [file for file in files if other_task(file) == KEYPOINTS]):
            files = poses
        elif instances := [file for file in files if file.name.lower().startswith("instances")]:
            covered = {None, *(split_of(file.stem) or "train" for file in instances)}
            others = (file for file in files if not _OTHER_TASK.match(file.name))
            files = instances + [file for file in others if split_of(file.stem) not in covered]
        if len(files) > MAX_SET_FILES and not is_coco(files[0]):
            files = [file for file in files if _USUAL_NAME.search(file.name)]
        return [file for file in files if is_coco(file)]

    return look_in([root.child(*LABEL_FOLDERS)]) or look_in([*tops, *(t.child(*LABEL_FOLDERS) for t in tops)])
