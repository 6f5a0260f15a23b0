"""From the datasets that a file builds to one `Dataset`, and to the settings that would find it again."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detector.compat.adapter import adapt
from detector.compat.file import YoloxFile, additions
from detector.compat.pipelines import Pipeline
from detector.compat.stock.datasets import VOC_CLASSES, COCODataset, StockDataset, VOCDetection
from detector.datasets import DEFAULT_VAL_FRACTION, Dataset, Index
from detector.datasets.discovery.folders import SPLITS
from detector.datasets.holdout import hold_out
from detector.datasets.index import join_classes, order_classes
from detector.datasets.index_cache import Checked
from detector.datasets.load import read_split
from detector.datasets.problems import Kind
from detector.datasets.spelling import spelled_as
from detector.errors import DataError, SettingError, some_of


def redirected(pipeline: Pipeline, split: str, given: Mapping[str, Any]) -> Pipeline:
    """Return the pipeline with the paths in `given`, which win over those that the file spells out."""
    if not isinstance(pipeline.dataset, StockDataset):
        return pipeline
    dataset: Any = copy.copy(pipeline.dataset)
    root, file, images = (given.get(name) for name in ("data_dir", f"{split}_ann", f"{split}_images"))
    paths = {}
    if root and not Path(dataset.data_dir).resolve().is_relative_to(root):
        paths["data_dir"] = root
    if isinstance(dataset, COCODataset):
        if file and not str(dataset.json_file).endswith(file):
            paths["json_file"] = file
        if images:
            paths["name"] = images
    elif file or images:
        raise SettingError(
            f"{split}_ann and {split}_images do not apply to VOCDetection. Edit its image_sets."
        )
    if paths:
        vars(dataset).update(paths)
        vars(dataset).pop("_index", None)
    return replace(pipeline, dataset=dataset)


def read_dataset(file: YoloxFile, pipelines: Mapping[str, Pipeline]) -> Dataset:
    """Read every pipeline's split into one `Dataset`. Call it while the file is running."""
    read = _read_splits(file, pipelines)
    indexes = {split: index for split, (index, _) in read.items()}
    problems = tuple(problem._replace(split=split) for split, (_, found) in read.items() for problem in found)
    last = [*pipelines.values()][-1]
    if all(isinstance(pipeline.dataset, VOCDetection) for pipeline in pipelines.values()):
        classes = _voc_classes(file, last.dataset, indexes)
        ids = tuple(range(len(classes)))
        indexes = {split: replace(i.with_classes(classes), category_ids=ids) for split, i in indexes.items()}
    else:
        indexes = _under_one_naming(file, indexes)
        classes = next(iter(indexes.values())).classes
    layout = "VOC" if last.scored_as_voc else "COCO" if _is_stock(last.dataset) else "Custom"
    return Dataset(layout, Path(locate(file, pipelines)["data_dir"]), classes, indexes, problems)


def locate(file: YoloxFile, pipelines: Mapping[str, Pipeline]) -> dict[str, str]:
    """Return the settings with which a checkpoint finds the scored split, or else learns that it needs the file."""
    split, scored = [*pipelines][-1], [*pipelines.values()][-1].dataset
    if not _is_stock(scored) or len(getattr(scored, "image_sets", ())) > 1:
        return {"data_dir": str(file.path.resolve())}
    paths = {"data_dir": Path(scored.data_dir)}
    if isinstance(scored, VOCDetection):
        paths[f"{split}_ann"] = scored.source().sidecars.lists[0]
    else:
        for split, pipeline in pipelines.items():
            if isinstance(pipeline.dataset, COCODataset):
                source = pipeline.dataset.source()
                paths |= {f"{split}_ann": source.file, f"{split}_images": source.images.folders[0].path}
    return {name: str(path.absolute()) for name, path in paths.items()}


def usual_paths(folder: Path) -> dict[str, str]:
    """Return those of YOLOX's own paths that exist, as settings. The rest are found as in any other layout."""
    paths: dict[str, str] = {}
    for split in SPLITS:
        file, images = f"instances_{split}2017.json", f"{split}2017"
        if (folder / "annotations" / file).is_file():
            paths[f"{split}_ann"] = file
        if (folder / images).is_dir():
            paths[f"{split}_images"] = images
    return paths


def has_annotations(folder: Path, name: str | None) -> bool:
    """Return whether an annotation file of this name exists in any place where it is looked for."""
    places = folder / "annotations", folder, Path()
    return name is not None and any((place / name).exists() for place in places)


def with_parent_class(dataset: Dataset, num_classes: int | None) -> Dataset:
    """Add Roboflow's unused category 0 if `num_classes` counts it, as YOLOX's files and weights do."""
    parent = next((p.detail for p in dataset.problems if p.kind is Kind.PARENT_CLASS), None)
    if parent is None or num_classes != len(dataset.classes) + 1:
        return dataset
    classes = (f"{parent} (parent)" if parent in dataset.classes else parent, *dataset.classes)
    return replace(
        dataset,
        classes=classes,
        splits={split: index.with_classes(classes) for split, index in dataset.splits.items()},
        problems=tuple(problem for problem in dataset.problems if problem.kind is not Kind.PARENT_CLASS),
    )


def _is_stock(dataset: object) -> bool:
    kind = VOCDetection if isinstance(dataset, VOCDetection) else COCODataset
    return isinstance(dataset, kind) and not additions(dataset, kind)


def _read_splits(file: YoloxFile, pipelines: Mapping[str, Pipeline]) -> dict[str, Checked]:
    read: dict[str, Checked] = {}
    for split, pipeline in pipelines.items():
        try:
            read[split] = _read(file, pipeline.dataset, split)
        except DataError:
            # The trackers' final models train on all that is labelled, and name the benchmark's test set as val.
            if "train" not in read or not _is_unlabelled(pipeline.dataset):
                raise
            file.warn(
                f"{pipeline.dataset.json_file} has no boxes, so a tenth of the training images is scored in its "
                "place, and not trained on."
            )
            read[split] = hold_out(read["train"][0], DEFAULT_VAL_FRACTION)[1], []
    return read


def _is_unlabelled(dataset: object) -> bool:
    return isinstance(dataset, COCODataset) and not len(dataset.source().read().index.boxes)


def _read(file: YoloxFile, dataset: Any, split: str) -> Checked:
    name = type(dataset).__name__
    if _is_stock(dataset):
        index, problems = read_split(dataset.source(), split)
        drops_difficult = isinstance(dataset, VOCDetection) and not dataset.target_transform.keep_difficult
        if split == "train" and drops_difficult:
            index = index.keep_boxes(~index.difficult)
        return index, problems
    if not hasattr(dataset, "pull_item"):
        raise SettingError(
            f"{name} has no pull_item, so it cannot be read. To train on several datasets, use sources=A,B."
        )
    if isinstance(dataset, StockDataset):
        own = additions(dataset, VOCDetection if isinstance(dataset, VOCDetection) else COCODataset)
        if "pull_item" not in own and (unused := [method for method in own if method != "__len__"]):
            raise SettingError(
                f"{name}'s {some_of(unused)} would never be called. Override pull_item instead."
            )
    if split != "train" and "__getitem__" in vars(type(dataset)):
        file.warn(f"{name}'s __getitem__ is never called: images and boxes come from its pull_item.")
    return adapt(dataset, split, file.path, file.exp.num_classes)


def _voc_classes(file: YoloxFile, dataset: VOCDetection, indexes: Mapping[str, Index]) -> tuple[str, ...]:
    """Return the classes in the order of YOLOX's package, which its checkpoints follow but do not record.

    A split may lack a class, and the others must keep their numbers.
    """
    first, *_ = (index.classes for index in indexes.values())
    seen = join_classes(index.classes for index in indexes.values())
    if list(first) != order_classes((), first):  # The order was declared.
        return seen
    is_our_order = _is_stock(dataset) and not dataset.declared_classes()
    theirs = file.checkout.class_names("VOC_CLASSES") if file.checkout and is_our_order else None
    for known in (theirs or (), VOC_CLASSES):
        if {*seen} <= {*known} and len(known) == file.exp.num_classes:
            return known
    classes = tuple(order_classes(theirs if theirs and {*seen} == {*theirs} else (), seen))
    if is_our_order and len(classes) > 1 and classes != theirs:
        file.warn(
            f"the classes are numbered alphabetically ({some_of(classes)}). A checkpoint that YOLOX trained has no "
            "names and follows its VOC_CLASSES, so it may mix them up. To use one, list the names in that order in "
            f"{Path(dataset.data_dir, 'classes.txt')}."
        )
    return classes


def _are_renamed(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether two lists can be one under other names. A name that both have, in two places, shows that they are not."""
    if len(ours) != len(theirs) or {*ours} == {*theirs}:
        return False
    return all(
        name == other or name not in theirs
        for name, other in zip(spelled_as(ours, theirs), theirs, strict=True)
    )


def _under_one_naming(file: YoloxFile, indexes: dict[str, Index]) -> dict[str, Index]:
    """By name where that works. Trackers train on "person" and validate on "pedestrian", which YOLOX never sees."""
    train, val = indexes.get("train"), indexes.get("val")
    if train and val and _are_renamed(train.classes, val.classes):
        file.warn(
            f"the training classes ({some_of(train.classes)}) are matched by position with those of validation, "
            f"and take their names ({some_of(val.classes)})."
        )
        return indexes | {"train": replace(train, classes=val.classes)}
    classes = join_classes(index.classes for index in indexes.values())
    return {split: index.with_classes(classes) for split, index in indexes.items()}
