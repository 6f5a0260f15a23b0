"""From a path to checked indexes: find the layout, read each split, pair it with its images, check it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from detector.datasets.checks import check
from detector.datasets.discovery.folders import LABEL_FOLDERS, SPLITS, Folder, has_meaning
from detector.datasets.discovery.layout import Draft, Layout, Request, SplitReader
from detector.datasets.discovery.pairing import pair, with_distinct_ids
from detector.datasets.drawn import refuse_marked, refuse_outlined
from detector.datasets.formats import ANNOTATION_SUFFIXES, find_layout
from detector.datasets.holdout import hold_out
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset, Index, join_indexes
from detector.datasets.index_cache import Checked, cached
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, SettingError, did_you_mean, some_of


def load_dataset(
    path: str | Path,
    *,
    images: str | Path | None = None,
    annotations: Mapping[str, str | Path] | None = None,
    image_dirs: Mapping[str, str | Path] | None = None,
    splits: Collection[str] | None = None,
    val_fraction: float = 0.0,
    need_images: bool = True,
    need_sizes: bool = True,
) -> Dataset:
    """Read the dataset at `path`: its folder, or its annotation file or folder.

    Args:
        images: Where the images are, if not with the annotations.
        annotations: A split's own annotation file, list or label folder: absolute, or in `path` or its
            `annotations` folder.
        image_dirs: A split's own folder of images.
        splits: The splits to read, each of which must exist; by default, all there are. The classes and
            the hold-out do not depend on it. `["all"]` gives one split of that name, which joins every
            split that has boxes and holds nothing out.
        val_fraction: The share of train to hold out when there is no validation split.
        need_images: If false, an image is opened only where its stated size is missing or leaves a box
            outside it.
        need_sizes: If false too, boxes in pixels need neither an image nor a size. Enough for scoring.
    """
    if not 0 <= val_fraction < 1:
        raise SettingError(f"val_fraction must be at least 0 and less than 1, not {val_fraction}.")
    whole = list(splits or ()) == ["all"]
    if whole:
        splits, val_fraction = None, 0.0
    for split in (*(splits or ()), *(annotations or ()), *(image_dirs or ())):
        if split not in SPLITS:
            raise SettingError(f"Splits are train, val and test, not {split!r}.{did_you_mean(split, SPLITS)}")
    request = _request(path, images, annotations or {}, image_dirs or {}, "test" in (splits or ()))
    layout = find_layout(request)
    held_out = val_fraction > 0 and "train" in layout.readers and "val" not in layout.readers
    available = [split for split in SPLITS if split in layout.readers or (split == "val" and held_out)]
    wanted = available if splits is None else splits
    for split in wanted:
        if split not in available:
            raise DataError(
                f"{layout.root} has no {split} split, only {some_of(available)}. "
                f"Name its annotations with {split}_ann=PATH."
            )

    needed = {"train" if held_out and split == "val" else split for split in wanted}
    indexes, classes, problems = _read_splits(
        layout, needed, need_images, need_sizes, optional_test=splits is None
    )
    indexes = {split: _relabelled(index, classes, layout) for split, index in indexes.items()}
    if held_out and "train" in indexes:
        indexes["train"], indexes["val"] = hold_out(indexes["train"], val_fraction)
    chosen = {split: indexes[split] for split in SPLITS if split in wanted and split in indexes}
    if whole:
        chosen = {"all": _joined(chosen, classes, layout)}
    return Dataset(layout.name, layout.root, classes, chosen, (*layout.problems, *problems), held_out)


def _joined(splits: Mapping[str, Index], classes: tuple[str, ...], layout: Layout) -> Index:
    """Join the splits that have boxes. An image that is in several counts once."""
    parts, seen = [], set[str]()
    for index in splits.values():
        if len(index.boxes):
            parts.append(index.select([file not in seen for file in index.files]))
            seen.update(index.files)
    if not parts:
        raise DataError(f"No boxes found in {layout.root}. Check that its labels are there.")
    return join_indexes(parts, classes)


def _read_splits(
    layout: Layout, needed: Collection[str], need_images: bool, need_sizes: bool, optional_test: bool
) -> tuple[dict[str, Index], tuple[str, ...], list[Problem]]:
    """Read the needed splits. The classes are train's, then any that only val has, then test's."""
    indexes, names, problems = {}, list[str](), []
    for split in sorted(layout.readers, key=SPLITS.index):
        reader = layout.readers[split]
        if split not in needed:
            if split != "test":
                names += _read_classes(reader)
            continue
        try:
            indexes[split], found = read_split(reader, split, need_images, need_sizes)
            names += indexes[split].classes
        except DataError as error:
            if split != "test" or not optional_test or not indexes:
                raise
            found = [Problem(Kind.UNREAD_SPLIT, reader.location, str(error))]
        problems += [problem._replace(split=split) for problem in found]
    return indexes, tuple(dict.fromkeys(names)), problems


def read_split(reader: SplitReader, split: str, need_images: bool = True, need_sizes: bool = True) -> Checked:
    """Read one split, pair it with its images and check it. The result is cached on disk."""

    def build() -> Draft:
        draft = reader.read()
        if split != "test" and not len(draft.index.boxes):
            raise DataError(
                f"No boxes found for {split} in {reader.location} ({len(draft.index):,} images"
                f"{_dropped(draft)}). Check that the labels are there, and were exported with boxes."
            )
        draft = pair(draft, reader.images, need_images, need_sizes, scored=split != "train")
        draft = check(draft)
        if split != "test" and draft.index.crowd.all():
            raise DataError(
                f"No usable boxes for {split} in {reader.location} ({draft.index.crowd.sum():,} crowds"
                f"{_dropped(draft)}). Check that the boxes are in this format's units."
            )
        if need_images:
            draft.watched += refuse_marked(draft.index)
            if draft.normalized and draft.named_by_labels:  # YOLO's, the only labels that `predict` left.
                refuse_outlined(draft.index)
        return replace(draft, index=with_distinct_ids(draft.index))

    return cached(f"{reader!r} {split} {need_images} {need_sizes}", build)


def _read_classes(reader: SplitReader) -> tuple[str, ...]:
    def build() -> Draft:
        draft = reader.read_classes()
        return Draft(draft.index.select([]), [], draft.watched)

    return cached(f"{reader!r} classes", build)[0].classes


def _dropped(draft: Draft) -> str:
    return "".join(f"; {kind.value}" for kind in dict.fromkeys(problem.kind for problem in draft.problems))


def _relabelled(index: Index, classes: tuple[str, ...], layout: Layout) -> Index:
    """Give a split the dataset's classes. Outside COCO, a class's position serves as its category id."""
    index = index.with_classes(classes)
    return index if layout.name == "COCO" else replace(index, category_ids=tuple(range(len(classes))))


def _request(
    path: str | Path,
    images: str | Path | None,
    annotations: Mapping[str, str | Path],
    image_dirs: Mapping[str, str | Path],
    needs_test: bool,
) -> Request:
    """Resolve the paths that the user gave, each of which must exist."""
    given = _find(path, "The dataset", [Path()])
    file = given if given.is_file() else None
    if file and file.suffix == ".py":
        raise DataError(f"{file} is an experiment, not a dataset. To use its data, give it with `exp`.")
    if file and file.suffix.lower() not in ANNOTATION_SUFFIXES:
        raise DataError(
            f"{file} is not an annotation file ({', '.join(ANNOTATION_SUFFIXES)}). "
            "Give the dataset's folder, unpacking it first if this is an archive."
        )
    root = Folder(given.parent if file else given)
    # Annotations alone are part of the dataset around them.
    only_labels = root.name.lower() in LABEL_FOLDERS and not root.holds(IMAGE_SUFFIXES)
    if only_labels or (file and file.suffix.lower() in (".json", ".xml") and has_meaning(root.name)):
        root = Folder(root.path.parent)
    image_root = _folder(images, "The images", [Path(), root.path]) if images else None
    label_places = [root, root.child(*LABEL_FOLDERS), root.descend(["imagesets", "main"])]
    image_places = [image_root, root, root.child("images")]
    label_paths = [*(folder.path for folder in label_places if folder), Path()]
    image_paths = [*(folder.path for folder in image_places if folder), Path()]
    return Request(
        root,
        file,
        image_root,
        {split: _find(name, f"The {split} annotations", label_paths) for split, name in annotations.items()},
        {split: (_folder(name, f"The {split} images", image_paths),) for split, name in image_dirs.items()},
        needs_test,
    )


def _find(name: str | Path, what: str, places: list[Path]) -> Path:
    # Not `resolve`: a link to a file belongs to the folder that it is in.
    tried = dict.fromkeys(Path(os.path.abspath(p / Path(name).expanduser())) for p in places)  # noqa: PTH100
    if found := next((path for path in tried if path.exists()), None):
        return found
    beside = (other.name for path in tried if path.parent.is_dir() for other in path.parent.iterdir())
    hint = did_you_mean(Path(name).name, beside, cutoff=0.75)
    raise DataError(f"{what} cannot be found: there is no {' or '.join(map(str, tried))}.{hint}")


def _folder(name: str | Path, what: str, places: list[Path]) -> Folder:
    path = _find(name, what, places)
    if not path.is_dir():
        raise DataError(f"{what} should be a folder, but {path} is a file.")
    return Folder(path)
