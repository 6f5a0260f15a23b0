"""From a path to checked indexes: find the layout, read each split, pair it with its images, check it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from detector.datasets.checks import check
from detector.datasets.discovery.draft import Draft, SplitReader
from detector.datasets.discovery.finder import Finder
from detector.datasets.discovery.folders import LABEL_FOLDERS, SPLITS, Folder, has_meaning
from detector.datasets.discovery.inventory import Inventory
from detector.datasets.discovery.layout import Layout, Request, Supplement
from detector.datasets.discovery.pairing import pair, with_distinct_ids
from detector.datasets.discovery.signatures import refuse_unread_format
from detector.datasets.drawn import refuse_marked
from detector.datasets.formats import ANNOTATION_SUFFIXES
from detector.datasets.holdout import SPLIT_RULE, hold_out, pooled_if_same
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset, Index, join_classes, join_indexes
from detector.datasets.index_cache import Checked, cached
from detector.datasets.layouts.plan import find_layout, unread_summary
from detector.datasets.merging import merge
from detector.datasets.problems import Kind, Problem
from detector.datasets.spelling import respellings
from detector.datasets.tasks import task_of, with_task
from detector.datasets.unlabelled import without_false_backgrounds, without_unlabelled
from detector.errors import DataError, SettingError, did_you_mean, some_of
from detector.tasks import TaskName


class _NoBoxes(DataError):
    """A split has nothing to train on or to score against."""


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
    train_on_crowds: bool = False,
    task: TaskName | Literal["all"] = "boxes",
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
        val_fraction: The share of train to hold out when there is no validation split, or it repeats train.
            The images decide which, so they are read if they are there, whatever `need_images` says.
        need_images: If false, an image is opened only where its stated size is missing or leaves a box
            outside it.
        need_sizes: If false too, boxes in pixels need neither an image nor a size. Enough for scoring.
        train_on_crowds: Take crowds for single objects in every split, as masks from CVAT are.
        task: The task whose shapes are read beside the boxes, or "all" for every shape as it is written.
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
    request = replace(request, for_keypoints=task == "keypoints")
    read = partial(
        read_split, need_images=need_images, need_sizes=need_sizes, train_on_crowds=train_on_crowds, task=task
    )
    layout = _without_unreadable(find_layout(request), read)
    may_hold_out = val_fraction > 0 and "train" in layout.readers
    by_content = may_hold_out and SPLIT_RULE.get() == "group"
    with_images = partial(read, need_images=True, need_sizes=True)
    pooled = _pooled_if_same(layout, with_images) if by_content and "val" in layout.readers else None
    held_out = may_hold_out and ("val" not in layout.readers or pooled is not None)
    if held_out and by_content and not need_images and _readable(layout, "train", with_images):
        read = with_images
    available = [split for split in SPLITS if split in layout.readers or (split == "val" and held_out)]
    wanted = available if splits is None else splits
    for split in wanted:
        if split not in available:
            raise DataError(
                f"{layout.root} has no {split} split, only {some_of(available)}. "
                f"Name its annotations with {split}_ann=PATH."
            )

    needed = {"train" if held_out and split == "val" else split for split in wanted}
    if whole or needed == {"val"}:  # They are only to be scored, and background gives false positives.
        read = partial(read, may_be_background=True)
    try:
        indexes, classes, problems = _read_splits(layout, needed, read, optional_test=splits is None)
    except _NoBoxes as error:
        raise DataError(f"{error}{unread_summary(layout.problems)}") from None
    problems = [*dict.fromkeys(layout.problems), *problems]
    indexes, problems = without_false_backgrounds(indexes, problems)
    indexes = {split: _relabelled(index, classes, layout) for split, index in indexes.items()}
    if held_out and "train" in indexes:
        train = indexes["train"] if pooled is None else _relabelled(pooled, classes, layout)
        indexes["train"], indexes["val"] = hold_out(train, val_fraction)
    chosen = {split: indexes[split] for split in SPLITS if split in wanted and split in indexes}
    if whole:
        chosen = {"all": _joined(chosen, layout)}
    reserves = need_images and "train" in wanted and "test" in layout.readers and "test" not in wanted
    reserved = _readable(layout, "test", read) if reserves else None
    dataset = Dataset(layout.name, layout.root, classes, chosen, tuple(problems), held_out, reserved=reserved)
    return dataset if task == "all" else with_task(dataset, task_of(task, [dataset]))


def _readable(layout: Layout, split: str, read: Callable[..., Checked]) -> Index | None:
    """Return a split that was not asked for, unless it cannot be read."""
    with suppress(DataError):
        return read(layout.readers[split], split, supplements=layout.supplements.get(split, ()))[0]
    return None


def _pooled_if_same(layout: Layout, read: Callable[..., Checked]) -> Index | None:
    """Return train and val as one if val repeats train. If val has far fewer labels it cannot, and neither is read."""

    def label_bytes(split: str) -> int:
        return sum(
            path.stat().st_size for path in map(Path, layout.readers[split].label_files()) if path.is_file()
        )

    with suppress(DataError):
        if 3 * label_bytes("val") >= label_bytes("train"):
            train, val = (_readable(layout, split, read) for split in ("train", "val"))
            return pooled_if_same(train, val) if train and val else None
    return None


def _joined(splits: Mapping[str, Index], layout: Layout) -> Index:
    """Join the splits that have boxes. An image that is in several counts once."""
    parts, seen = [], set[str]()
    for index in splits.values():
        if len(index.boxes) or not any(len(each.boxes) for each in splits.values()):
            parts.append(index.select([file not in seen for file in index.files]))
            seen.update(index.files)
    if not parts:
        raise DataError(f"No boxes found in {layout.root}. Check that its labels are there.")
    return join_indexes(parts)


def _without_unreadable(layout: Layout, read: Callable[..., Checked]) -> Layout:
    """Name as unread the optional splits that cannot be read."""
    readers, problems = dict(layout.readers), list(layout.problems)
    for split in sorted(layout.optional):
        supplements = layout.supplements.get(split, ())
        try:
            read(readers[split], split, supplements=supplements)
        except DataError as error:
            for reader in (readers.pop(split), *(each.reader for each in supplements)):
                problems += [Problem(Kind.UNREAD_LABELS, file, str(error)) for file in reader.label_files()]
    return replace(layout, readers=readers, problems=problems)


def _read_splits(
    layout: Layout, needed: Collection[str], read: Callable[..., Checked], optional_test: bool
) -> tuple[dict[str, Index], tuple[str, ...], list[Problem]]:
    """Read the needed splits. The classes are train's, then any that only val has, then test's."""
    indexes, names, problems = {}, [], []
    for split in sorted(layout.readers, key=SPLITS.index):
        reader, supplements = layout.readers[split], layout.supplements.get(split, ())
        if split not in needed:
            if split != "test":
                names.append(_read_classes(reader, split, supplements, read))
            continue
        try:
            indexes[split], found = read(reader, split, supplements=supplements)
            names.append(indexes[split].classes)
        except DataError as error:
            if split != "test" or not optional_test or not indexes:
                raise
            found = [Problem(Kind.UNREAD_SPLIT, reader.location, str(error))]
        problems += [problem._replace(split=split) for problem in found]
    problems += [Problem(Kind.MERGED_CLASS, str(layout.root), each) for each in respellings(names)]
    return indexes, join_classes(names), problems


def read_split(
    reader: SplitReader,
    split: str,
    need_images: bool = True,
    need_sizes: bool = True,
    *,
    supplements: Sequence[Supplement] = (),
    train_on_crowds: bool = False,
    may_be_background: bool = False,
    task: TaskName | Literal["all"] = "boxes",
) -> Checked:
    """Read one split, pair it with its images, check it and merge its supplements. The result is cached on disk."""
    finders: dict[tuple[Folder, ...], Finder] = {}
    scored = split != "train"
    locate = bool(supplements)

    def needs_boxes(draft: Draft) -> bool:
        is_background = len(draft.index) and not len(draft.index.boxes) and not draft.problems
        return split != "test" and not (may_be_background and is_background)

    def checked(own: SplitReader) -> Draft:
        own = replace(own, task=task)
        draft = own.read()
        if own.wants_outlines:  # Then no shape was reduced to its box.
            draft.problems = [each for each in draft.problems if each.kind is not Kind.BOX_FROM_POLYGON]
        if needs_boxes(draft) and not supplements and not len(draft.index.boxes):
            raise _no_boxes(draft, split, own)
        draft = pair(draft, own.images, finders, need_images, need_sizes, scored=scored, locate=locate)
        draft = check(draft)
        if need_images:
            draft.watched += refuse_marked(draft.index)
        return replace(draft, index=with_distinct_ids(draft.index))

    def build() -> Draft:
        draft = checked(reader)
        if supplements:
            draft = merge(draft, supplements, checked, split)
        draft = without_unlabelled(draft)
        draft.watched += [folder for finder in finders.values() for folder in finder.listed]
        if train_on_crowds:  # A box that is to be ignored is a difficult crowd, and stays one.
            draft.index = replace(draft.index, crowd=draft.index.crowd & draft.index.difficult)
            draft.problems = [problem for problem in draft.problems if problem.kind is not Kind.MASK_CROWD]
        if needs_boxes(draft) and draft.index.crowd.all():
            raise _no_boxes(draft, split, reader)
        return draft

    options = need_images, need_sizes, train_on_crowds, may_be_background, task
    return cached(f"{reader!r} {supplements!r} {split} {options}", build)


def _no_boxes(draft: Draft, split: str, reader: SplitReader) -> _NoBoxes:
    """Return the refusal of a split without boxes, with the advice that its problems support."""
    kinds = dict.fromkeys(problem.kind for problem in draft.problems)
    crowds = int((draft.index.crowd & ~draft.index.difficult).sum())
    found = [f"{len(draft.index):,} images"]
    found += [kind.value for kind in kinds if kind is not Kind.UNREAD_LABELS]
    what = "No usable boxes"
    if crowds:
        advice = (
            f"All {crowds:,} boxes are crowds. If they are single objects, set train_on_crowds=true "
            "(for check and convert, --train-on-crowds)."
        )
    elif Kind.OUTSIDE_BOX in kinds or Kind.EMPTY_BOX in kinds:
        advice = "Check that the boxes are in this format's units."
    else:
        what, advice = "No boxes found", "Check that the labels are there, and were exported with boxes."
    unread = unread_summary(draft.problems)
    return _NoBoxes(f"{what} for {split} in {reader.location} ({'; '.join(found)}). {advice}{unread}")


def _read_classes(
    reader: SplitReader, split: str, supplements: Sequence[Supplement], read: Callable[..., Checked]
) -> tuple[str, ...]:
    """Return the classes of a split that is not needed itself. Only merging tells which its supplements add."""
    if supplements:
        for options in ({}, {"need_images": False, "need_sizes": False}):
            with suppress(DataError):
                return read(reader, split, supplements=supplements, **options)[0].classes

    def build() -> Draft:
        draft = reader.read_classes()
        return Draft(draft.index.select([]), [], draft.watched)

    return cached(f"{reader!r} classes", build)[0].classes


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
    if file:
        refuse_unread_format(file)
    if file and file.suffix.lower() not in ANNOTATION_SUFFIXES:
        raise DataError(
            f"{file} is not an annotation file ({', '.join(ANNOTATION_SUFFIXES)}). "
            "Give the dataset's folder, unpacking it first if this is an archive."
        )
    root = Folder(given.parent if file else given)
    # Annotations alone are part of the dataset around them.
    only_labels = root.name.lower() in LABEL_FOLDERS and not root.holds(IMAGE_SUFFIXES)
    is_split_file = file and file.suffix.lower() in (".json", ".xml", ".csv", ".tsv")
    if only_labels or (is_split_file and has_meaning(root.name)):
        root = Folder(root.path.parent)
    image_root = _folder(images, "The images", [Path(), root.path]) if images else None
    label_places = [root, root.child(*LABEL_FOLDERS), root.descend(["imagesets", "main"])]
    image_places = [image_root, root, root.child("images")]
    label_paths = [*(folder.path for folder in label_places if folder), Path()]
    image_paths = [*(folder.path for folder in image_places if folder), Path()]
    return Request(
        Inventory(root),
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
