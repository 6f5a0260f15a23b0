"""One of our experiments, which takes its settings, data and model from a YOLOX file's."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from detector.compat import attributes, data, hooks, network
from detector.compat.attributes import DATA_PATHS, SHARED, is_its_own, settings_in
from detector.compat.file import YoloxFile, running
from detector.compat.pipelines import HOOKS, Pipeline, pixels_of, read_pipeline, splits_to_read
from detector.compat.stock import exp as stock
from detector.datasets import Dataset
from detector.datasets.discovery.folders import SPLITS
from detector.errors import UsageError
from detector.exp.derived import fill, forget_derived
from detector.exp.experiment import Exp, Scheduler
from detector.exp.parse import parsed_like
from detector.exp.settings import TYPES, override
from detector.images import Size
from detector.models import DetectionModel
from detector.pixels import LEGACY_PIXELS, PixelFormat

# Showing a loader the settings that were taken from it would apply its arithmetic twice on resume.
_SEEN_BY_LOADERS = ("input_size", "test_size", "num_classes", "seed")


class TranslatedExp(stock.YoloxDefaults, Exp):
    """A setting comes from an override, else the file's hooks, else its attributes, else YOLOX's defaults."""

    def __init__(self, file: YoloxFile) -> None:
        self._file = file
        self._given: dict[str, Any] = {}
        self._taken: dict[str, Any] = {}
        self._shared: set[str] = set()
        self._pipelines: dict[str, Pipeline] = {}
        self._pixels: PixelFormat | None = None
        self._custom_model = False
        self._view: stock.Exp | None = None
        self._copy_inventions()
        attributes.warn_about_the_unused(file)
        if file.checkout:
            file.warn(file.checkout.base_is_not_run())

    def update(self, **settings: Any) -> Self:
        forget_derived(self)
        # Copies of this experiment share both, and must not change with it.
        self._file, self._given = self._file.copy(), dict(self._given)
        theirs = self._file.exp
        assigned = {name: getattr(self, name) for name, v in self._taken.items() if getattr(self, name) != v}
        for name, value in (assigned | settings).items():
            if is_its_own(self._file, name, value):
                self._file.assign(name, parsed_like(getattr(theirs, name), name, value))
                continue
            override(self, name, value)
            value = self._given[name] = getattr(self, name)
            if value is not None and (name in SHARED or hasattr(theirs, name)):
                self._file.assign(name, value)
        self._translate()
        return self

    def find_data(self, splits: Collection[str]) -> Path:
        if not self._builds_its_data():
            return super().find_data(splits)
        pipelines = self._read(splits)
        with running(self._file.path):
            return Path(data.locate(self._file, pipelines)["data_dir"])

    def get_data(self, folder: Path, splits: Collection[str]) -> Dataset:
        if str(folder) in self.extra_data:
            return super().get_data(folder, splits)
        pipelines = self._read(splits)
        if self._builds_its_data():
            with self._running(_SEEN_BY_LOADERS):
                dataset = data.read_dataset(self._file, pipelines)
                paths = data.locate(self._file, pipelines)
            self._take(paths)
        else:
            if not self.sources:
                self._fit_paths(folder, splits)
            dataset = super().get_data(folder, splits)
        return data.with_parent_class(dataset, self.num_classes)

    def has_custom_data(self) -> bool:
        # A stock dataset's paths become settings, and a run notices images that come from code.
        return type(self).get_data is not TranslatedExp.get_data

    def get_model(self) -> DetectionModel:
        if not self._pipelines and not self.legacy and "legacy" not in self._given:
            self._find_pixels_without_data()
        if self._file.builds("model", "get_model"):
            with self._running():
                built = network.model_of(self._file)
            model: DetectionModel = built
            self._custom_model = not network.follows_from(self, built)
        else:
            model = super().get_model()
        if self._pixels not in (None, LEGACY_PIXELS) and "legacy" not in self._given:
            model.pixels, self._custom_model = self._pixels, True
        return model

    def has_custom_model(self) -> bool:
        return self._custom_model

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer_type != "sgd" or not self._file.builds("optimizer", "get_optimizer"):
            return super().get_optimizer(model)
        with self._running():
            return hooks.optimizer_of(self._file, model, self.batch_size)

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> Scheduler:
        if not self._file.overrides("get_lr_scheduler"):
            return super().get_lr_scheduler(lr, iters_per_epoch)
        with self._running():
            return hooks.scheduler_of(self._file, lr, iters_per_epoch)

    def get_random_size(self, epoch: int, rng: np.random.Generator) -> Size:
        if not self._file.overrides("random_resize"):
            return super().get_random_size(epoch, rng)
        with self._running():
            return hooks.size_from(self._file, epoch, rng)

    def as_the_file_sees_it(self) -> stock.Exp:
        """Return the `self` of the file's `get_loss` and the like: its experiment, with all our settings.

        It outlasts the call, since a transform or a callback reads it later.
        """
        theirs = self._file.bare_exp()
        view = self._view = self._view or theirs
        ours = {n: getattr(self, n) for n in TYPES if not is_its_own(self._file, n, getattr(theirs, n, None))}
        vars(view).update(vars(theirs) | vars(view) | ours)
        return view

    def _translate(self) -> None:
        """All that needs no data, afresh."""
        for name in self._taken.keys() - self._given.keys():
            delattr(self, name)
        self._taken, self._pipelines, self._view = {}, {}, None
        stated, theirs = settings_in(self._file), self._file.exp
        self._shared = {
            n for n in SHARED - DATA_PATHS if not is_its_own(self._file, n, getattr(theirs, n, None))
        }
        unused = DATA_PATHS if self.sources or self._builds_its_data() else ()
        self._take({name: value for name, value in stated.items() if name not in unused})
        self._copy_inventions()
        if self._file.overrides("get_model"):
            self._take_architecture()

    def _take_architecture(self) -> None:
        """Now, since it chooses the released weights and is compared with a checkpoint's."""
        with self._running() as theirs:
            built = network.settings_of_model(network.model_of(self._file))
            literal = {n: v for n, v in built.items() if v != getattr(theirs if n in SHARED else Exp, n)}
        self._file.forget("model")
        self._take(literal)
        for name, value in built.items():
            if self._given.get(name) not in (None, value):
                self._file.warn(f"get_model builds with {name}={value}, whatever the command says.")

    def _take(self, settings: Mapping[str, Any]) -> None:
        with running(self._file.path):
            for name, value in settings.items():
                if name not in self._given:
                    override(self, name, value)
                    self._taken = self._taken | {name: getattr(self, name)}
        if (self.no_aug_epochs or 0) > self.max_epoch:
            self._file.warn(
                f"no_aug_epochs ({self.no_aug_epochs}) covers the whole run, so there is no mosaic."
            )
            self.no_aug_epochs, self._taken = self.max_epoch, self._taken | {"no_aug_epochs": self.max_epoch}

    def _fit_paths(self, folder: Path, splits: Collection[str]) -> None:
        """YOLOX opens only the splits that it uses, so files name annotations that were never there."""
        unused = {f"{split}_ann" for split in SPLITS if split not in splits} & self._taken.keys()
        absent = {name for name in unused if not data.has_annotations(folder, getattr(self, name))}
        self._taken = {name: value for name, value in self._taken.items() if name not in absent}
        for name in absent:
            delattr(self, name)
        fill(self, **data.usual_paths(folder))

    def _copy_inventions(self) -> None:
        """So that they are saved with the run, and a change is named on resume."""
        vars(self).update({n: v for n, v in self._file.stated().items() if not hasattr(type(self), n)})

    def _running(self, names: Collection[str] = ()) -> AbstractContextManager[stock.Exp]:
        """The file sees what has been decided since: by a checkpoint, the data or a time budget."""
        ours = {name: value for name in names or self._shared if (value := getattr(self, name)) is not None}
        return self._file.seeing({name: v for name, v in ours.items() if v != self._taken.get(name)})

    def _builds_its_data(self) -> bool:
        return self._file.builds("dataset", *HOOKS) and not self.sources

    def _read(self, splits: Collection[str]) -> dict[str, Pipeline]:
        for split in splits_to_read(self._file, splits):
            if split not in self._pipelines:
                before = settings_in(self._file)
                with self._running(_SEEN_BY_LOADERS):
                    pipeline = data.redirected(read_pipeline(self._file, split), split, self._given)
                assigned = {n: v for n, v in settings_in(self._file).items() if v is not before.get(n)}
                self._pipelines = self._pipelines | {split: pipeline}
                self._take({n: v for n, v in assigned.items() if n in self._shared} | pipeline.settings)
        self._pixels = pixels_of(self._file, self._pipelines)
        if self._pixels is not None:
            self._take({"legacy": self._pixels == LEGACY_PIXELS})
        return {split: self._pipelines[split] for split in SPLITS if split in splits}

    def _find_pixels_without_data(self) -> None:
        try:
            self._read(["val"])
        except UsageError as error:  # A custom dataset may open its files at once.
            self._file.warn(
                f"its loader cannot be built ({error}), so the checkpoint decides the pixel format. A mean and "
                "std of the file's own are not applied to one of YOLOX's."
            )
