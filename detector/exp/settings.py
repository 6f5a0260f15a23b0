"""Every setting, with its type, scope, default and meaning. `resolve.py` gives the unset ones their values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from loguru import logger
from pydantic import Field

from detector.choices import (
    DEFAULT_VAL_FRACTION,
    Activation,
    EraseMode,
    OptimizerType,
    Precision,
    ScheduleName,
    SplitRule,
    TaskName,
    TrackerName,
)
from detector.errors import SettingError, did_you_mean
from detector.exp.parse import (
    MAX_SIDE,
    Choice,
    Count,
    Fold,
    InputSize,
    InputSizes,
    Levels,
    Location,
    NameOrFolder,
    Natural,
    NonNegative,
    Positive,
    Probability,
    Range,
    Several,
    Text,
    convert,
    parsed_like,
)
from detector.images import MAX_STRIDE
from detector.models.architectures import STRIDES
from detector.privacy import holds_path, without_secrets

T = TypeVar("T")

AUTO: Any = None
"""Left unset, and derived before anything reads it. A setting that may stay unset says `| None` instead."""


class Scope(Enum):
    """What a setting belongs to. One without a scope belongs to the run, and may be changed on resuming."""

    MACHINE = auto()
    """It changes no result, and is never taken from a checkpoint."""
    DEVICE = auto()
    """It changes the last bits of results, and is kept as long as the kind of device is."""
    FIXED = auto()
    """It shapes the weights, the optimiser's state or the meaning of a step, so a run cannot change it."""
    MODEL = auto()
    """It describes a trained model, so a run that starts from that model's weights keeps it."""
    SCORING = auto()
    """It says what a trained model is scored on, or how, so its exports carry it."""
    LENGTH = auto()
    """It decides how long the run is. Changing it plans the schedule anew."""
    SIZES = auto()
    """It decides the size of each step. Changing it draws the sizes anew."""


@dataclass(frozen=True)
class Follows:
    """A saved value of this setting is obsolete once one of these others is given another."""

    leaders: tuple[str, ...]


Machine = Annotated[T, Scope.MACHINE]
Device = Annotated[T, Scope.DEVICE]
Fixed = Annotated[T, Scope.FIXED]
Model = Annotated[T, Scope.MODEL]
Scoring = Annotated[T, Scope.SCORING]
Architectural = Model[Fixed[T]]
Length = Annotated[T, Scope.LENGTH]
Sizes = Annotated[T, Scope.SIZES]
DataPath = Annotated[Scoring[Text | None], Follows(("data_dir", "sources"))]
BatchSize = Annotated[Count, Field(le=2**16)]
Factor = Annotated[Positive, Field(le=100)]
ColourShift = Annotated[NonNegative, Field(le=255)]
Strides = Annotated[T, Field(le=MAX_SIDE // MAX_STRIDE)]


class Settings:
    """Sizes are (height, width), in multiples of 32 and at least 64."""

    # Model
    task: Fixed[Choice[TaskName]] = AUTO
    """What is found of each object: `boxes`, `rotated` boxes, `keypoints` or `masks`. Unset, that of `ckpt`, or else
    boxes. In evaluation, `boxes` scores only those of any model."""
    num_classes: Annotated[Count, Field(le=10**6)] = AUTO
    """Taken from the data, and refused if it disagrees with the data."""
    depth: Architectural[Factor] = 1.0
    """The multiplier of the number of blocks."""
    width: Architectural[Annotated[Positive, Field(ge=1 / 32, le=16)]] = 1.0
    """The multiplier of the number of channels."""
    depthwise: Architectural[bool] = False
    """Use depthwise-separable 3×3 convolutions, as nano does."""
    act: Architectural[Choice[Activation]] = "silu"
    """The activation: `silu`, `relu` or `lrelu`."""
    backbone: Architectural[Text] = "cspdarknet"
    """Or `darknet53`, with YOLOv3's neck and leaky ReLU; or the name of a timm model."""
    strides: Architectural[Annotated[Several[Count], Field(min_length=1)]] = STRIDES
    """The levels that detect: `4,8,16,32` adds one for tiny objects, `8,16,32,64` one for huge ones, and `16,32`
    drops one. Trained weights stay with their level. Unless given, those of `ckpt` stay."""
    pretrained_backbone: Machine[bool] = AUTO
    """Download a timm backbone's weights. Unset, it does unless the checkpoint has them."""
    foundation: NameOrFolder | None = None
    """Add a frozen vision transformer to the model, which then learns more from few labels and is much slower: a hub's
    name such as `facebook/dinov2-small`, or a folder. That of `ckpt` stays, unless this is `none`."""
    legacy: Fixed[bool | None] = None
    """Feed RGB with ImageNet's normalisation, for weights from before August 2021, instead of BGR 0–255.
    Unset, the checkpoint decides: by what it states, or else by its first layer's statistics."""
    pixel_range: Fixed[Levels] = AUTO
    """The samples that become black and white in images of more than 8 bits, such as `0,4095`; or `each`, to scale
    every image by its own. Unset, the training images decide, and the model keeps it."""

    # Data
    data_dir: Annotated[Scoring[Location | None], Follows(("sources",))] = None
    """A dataset in any layout. Unset, it is `$YOLOX_DATADIR/COCO`, else `datasets/COCO`."""
    extra_data: Annotated[Scoring[Several[Location]], Follows(("data_dir", "sources"))] = ()
    """More folders of any format, joined with `data_dir` into one dataset. Classes are matched by name. Those of
    the run that `ckpt` is from stay, unless this is `none`."""
    replace_labels: Annotated[Scoring[bool], Follows(("extra_data",))] = True
    """An image that a folder of `extra_data` has again takes that folder's labels, and stays in its split."""
    unlabelled: Several[Location] = ()
    """Folders of photos without labels. Each step also trains on a batch of them, as `teacher` labels them. Those
    that are labelled, or are like a validation or test image, are left out, so this may be the dataset's folder."""
    teacher: Location | None = None
    """What labels the `unlabelled` photos: a checkpoint, a run's folder or an export with the same classes. Unset,
    the run's own moving average does, from 40% of the run on."""
    train_ann: DataPath = None
    """The training annotations, if they are not found: absolute, or under `data_dir` or its `annotations/`."""
    val_ann: DataPath = None
    """The validation annotations, likewise."""
    test_ann: DataPath = None
    """The test annotations, likewise."""
    train_images: DataPath = None
    """The folder of training images, if it is not found."""
    val_images: DataPath = None
    """The folder of validation images, likewise."""
    test_images: DataPath = None
    """The folder of test images, likewise."""
    classes: Annotated[Scoring[Several[Text]], Follows(("data_dir",))] = ()
    """Train on these classes only."""
    train_on_crowds: Scoring[bool] = False
    """Take boxes marked as crowds for single objects, in training and in scoring. CVAT marks every mask so."""
    custom_data: Scoring[bool] = False
    """A record: the run had a `get_data` of its own, so its data is read only with its experiment. Give `false` to
    read the folder without it."""
    repeat_threshold: Probability = 0.0
    """Repeat-factor sampling: repeat the images of classes that fewer than this fraction of the images show."""
    val_fraction: Annotated[Scoring[Model[Positive]], Field(ge=0.001, le=0.9)] = DEFAULT_VAL_FRACTION
    """The fraction of train that is held out when there is no validation split."""
    fold: Annotated[Scoring[Fixed[Fold]], Follows(("data_dir", "sources"))] = ()
    """Cross-validation: `2/5` deals train and val together into five folds of whole groups, and validates on the
    second."""
    split_by: Scoring[Choice[SplitRule]] = "group"
    """`group` keeps clips, scenes and copies on one side. `name`, which runs from before 0.3.0 have, holds out each
    file by its name alone, and trains on copies of validation images."""
    max_unreadable: Probability = 0.01
    """The fraction of training images, rounded up, that may turn out unreadable in mid-run."""
    sources: Annotated[Scoring[Several[Location]], Follows(("data_dir",))] = ()
    """Several datasets to train on together and to score apart, in place of `data_dir`."""
    source_weights: Annotated[Several[Positive], Follows(("data_dir", "sources"))] = ()
    """Each source's share of the steps, or of the ranks. Unset, their sizes."""
    rank_groups: Annotated[bool, Follows(("data_dir",))] = False
    """Share out the sources among the ranks, instead of among the steps."""
    buckets: Choice[Literal["none", "aspect", "boxes"]] = "none"
    """Batch like images together: by `aspect` ratio, or by number of `boxes`."""
    bucket_sizes: Annotated[InputSizes, Follows(("buckets",))] = ()
    """The sizes of the aspect buckets, such as `512,384x640,640x384`. Unset, they follow from the data."""

    # Sizes
    input_size: Model[Sizes[InputSize]] = (640, 640)
    """The base training size. Nano and tiny have 416."""
    multiscale_range: Strides[Natural] | None = None
    """Training heights vary by ± this many strides of 32. 0 turns multiscale off."""
    random_size: Annotated[Sizes[Range[Strides[Count]]], Follows(("input_size", "multiscale_range"))] = AUTO
    """The least and greatest training height, in strides of 32. It wins over `multiscale_range`."""
    multiscale_interval: Sizes[Count] = AUTO
    """The steps between two draws of the size."""
    fixed_size_epochs: Sizes[Natural] = AUTO
    """How many final epochs stay at `input_size`."""
    train_on_crops: Annotated[Model[bool], Follows(("input_size",))] = AUTO
    """Train on `input_size` crops of the images at the scale that evaluation shows them at, instead of shrinking
    them to fit. Unset, it is on if the objects are small and no size is given."""

    # Augmentation
    mosaic_prob: Probability = AUTO
    """The fraction of samples that are mosaics. Only those get the affine transform and mixup."""
    mosaic_scale: Range[Factor] = AUTO
    """The affine transform's least and greatest scale."""
    mosaic_pivot: Choice[Literal["corner", "centre"]] = AUTO
    """The affine transform turns about the mosaic's top-left `corner`, or maps `centre` to centre."""
    mosaic_window: Annotated[Natural, Field(le=1024)] = AUTO
    """Draw the other images of a mosaic and of mixup from about this many neighbours in the stream, so that each
    file is decoded about once. 0 draws them from the whole dataset."""
    degrees: Annotated[NonNegative, Field(le=180)] = AUTO
    """Rotate by up to ± this many degrees. Unless given, rotated boxes and masks get 180 in data with no upright."""
    translate: Probability = 0.1
    """Shift by up to ± this fraction of the size."""
    shear: Annotated[NonNegative, Field(le=40)] = AUTO
    """Shear by up to ± this many degrees."""
    min_visibility: Probability = AUTO
    """A box that keeps less than this fraction of its area is not labelled."""
    enable_mixup: bool = AUTO
    """Blend one more labelled image into a mosaic."""
    mixup_prob: Probability = 1.0
    """How often mixup happens, if it is enabled."""
    mixup_scale: Range[Factor] = (0.5, 1.5)
    """The least and greatest scale of the blended image."""
    mixup_flip_prob: Annotated[Probability | None, Follows(("flip_prob",))] = None
    """How often the blended image is mirrored. Unset, half of the time, and never with `flip_prob=0`."""
    hsv_prob: Probability = 1.0
    """How often colours are shifted."""
    hsv_strength: Annotated[Several[ColourShift], Field(min_length=3, max_length=3)] = (5.0, 30.0, 30.0)
    """The greatest shifts of hue (of 180), saturation and value (of 255). Unless given, the hue is not shifted
    for data in which colour tells two classes apart."""
    flip_prob: Probability = 0.5
    """How often the image is flipped horizontally. Unless given, it is 0 for data that tells left from right."""
    flip_idx: Several[Natural] = ()
    """The keypoint that each one trades places with in a flip, from 0. Unset, the labels' own list or their names say
    so, and where neither does, nothing is flipped."""
    vflip_prob: Probability = 0.0
    """How often the image is flipped vertically. Unless given, it is 0.5 for data that looks alike upside down."""
    rot90_prob: Probability = 0.0
    """How often the image is rotated by quarter turns. Unless given, it is 0.75 for data that looks alike turned."""
    blur_prob: Probability = 0.0
    """How often the image is blurred."""
    noise_prob: Probability = 0.0
    """How often noise is added to the image."""
    re_prob: Probability = 0.0
    """How often random erasing covers parts of the image."""
    re_mode: Choice[EraseMode] = "const"
    """Erase with grey (`const`), a colour (`rand`) or noise (`pixel`)."""
    re_count: Annotated[Count, Field(le=1000)] = 1
    """How many rectangles are erased."""

    # Training
    recipe: Scoring[Fixed[Choice[Literal["auto", "yolox"]]]] = "auto"
    """The rules that derive unset settings: ours, or `yolox` for the published ones."""
    max_epoch: Length[Annotated[Count, Field(le=10**6)]] = 300
    """The number of epochs. Unless given, a fine-tuning gets as many as its data needs."""
    batch_size: Fixed[BatchSize] = AUTO
    """The images in one optimiser step, over all ranks."""
    auto_batch: bool = False
    """Choose an unset `batch_size` from the device's memory."""
    accumulate: BatchSize = 1
    """Gradient accumulation: work through each batch in this many parts. It saves memory, and keeps the batch."""
    warmup_epochs: NonNegative = AUTO
    """The length of the learning rate's warm-up. It may be a fraction."""
    no_aug_epochs: Natural = AUTO
    """The final phase: how many last epochs go without mosaic and mixup, and with the L1 loss."""
    optimizer_type: Fixed[Choice[OptimizerType]] = AUTO
    """`sgd` (Nesterov), `adamw` or `muon`."""
    lr: Annotated[NonNegative, Follows(("basic_lr_per_img",))] = AUTO
    """The peak learning rate. Unset, `peak_learning_rate` in `recipes.py` chooses it."""
    basic_lr_per_img: Annotated[NonNegative, Follows(("lr",))] = AUTO
    """The peak learning rate divided by `batch_size`, as YOLOX states it. `lr` wins over it."""
    backbone_lr_scale: NonNegative = AUTO
    """The learning rate of the backbone without its neck, as a multiple of `lr`."""
    class_lr_scale: NonNegative = AUTO
    """The learning rate of the class outputs, as a multiple of `lr`."""
    adapter_lr_scale: NonNegative = AUTO
    """The learning rate of the layers that read a `foundation`, as a multiple of `lr`."""
    branch_lr_scale: NonNegative = AUTO
    """The learning rate of the layers that a `task` adds, as a multiple of `lr`."""
    warmup_lr: NonNegative = 0.0
    """The learning rate at the start of the warm-up."""
    min_lr_ratio: Probability = 0.05
    """The learning rate of `yoloxwarmcos`'s final phase, as a fraction of the peak."""
    scheduler: Choice[ScheduleName] = AUTO
    """The learning-rate schedule. `yoloxwarmcos`: quadratic warm-up, cosine, flat final phase. `warmcos`: linear
    warm-up, cosine to 0. `wsd`: linear warm-up, flat, then linear to 0 over the second half. `cos` and `multistep`
    have no warm-up."""
    milestones: Several[Positive] = ()
    """The epochs at which `multistep` multiplies the learning rate by `gamma`."""
    gamma: Positive = 0.1
    """The factor of `multistep`."""
    momentum: Annotated[NonNegative, Field(le=0.9999)] = 0.9
    """SGD's and Muon's momentum, and AdamW's first beta. Unless given, it is 0.8 in a brief fine-tuning with Muon."""
    weight_decay: NonNegative = AUTO
    """It is not applied to biases and norms."""
    max_grad_norm: NonNegative = 0.0
    """Clip the gradient to this norm. 0 does not."""
    ema: bool = True
    """Evaluate and deploy an exponential moving average of the weights."""
    ema_images: Positive = AUTO
    """How many images the moving average spans: its decay is 1 − `batch_size` / `ema_images`."""
    ema_ramp: Positive = AUTO
    """After u steps, that decay is multiplied by 1 − exp(−u / `ema_ramp`)."""
    patience: Length[Natural] = 0
    """Early stopping: after this many epochs without a better AP, jump to the final phase. 0 never does."""
    time_budget: Length[NonNegative] = 0.0
    """The minutes into which the whole schedule is fitted. 0 sets no limit."""
    freeze: Fixed[Several[Text]] = ()
    """The names of modules that do not learn."""
    class_loss_weights: Several[Positive] = AUTO
    """What each class's objects count for in the default loss, in the order of the classes; or 1 for all alike."""
    box_prior: NonNegative = AUTO
    """The side in pixels of the boxes that a new head predicts. 0 means one stride."""
    class_prior: Annotated[NonNegative, Field(le=0.99)] = AUTO
    """The score that a new class starts with, from weights of zero. 0 means 0.01 and random weights."""
    sync_bn: bool = False
    """Use SyncBatchNorm across GPUs."""
    max_skipped_steps: Count = 25
    """How many non-finite steps in a row end the run."""
    started_from: Text | None = None
    """A record, not a choice: the checkpoint whose weights the run began with."""
    seed: Sizes[Annotated[Natural, Field(lt=2**64)]] = AUTO
    """With the settings, it decides every batch and the initial weights. Unset, it is drawn and saved."""

    # Evaluation
    test_size: Annotated[Model[InputSize], Follows(("input_size", "train_on_crops"))] = AUTO
    """The input size for evaluation, prediction and export. Unset, it is `input_size`, or larger with crops."""
    test_tile: Annotated[Model[Natural], Follows(("input_size", "train_on_crops", "test_size"))] = AUTO
    """Evaluate and predict in square tiles of this side, in the image's pixels; 0 for none. Unset, there are tiles
    only where frames are too large for one input at the scale of the crops."""
    test_conf: Scoring[Probability] = 0.01
    """The confidence threshold of evaluation. Published AP uses 0.001."""
    nmsthre: Probability = 0.65
    """The IoU threshold of non-maximum suppression (NMS)."""
    multi_label: bool = AUTO
    """Let an anchor give a detection for every class above the confidence threshold, not only for its best."""
    box_voting: bool = AUTO
    """Average each box that NMS keeps with the candidates of its class around it, weighted by score and IoU."""
    antialias: bool = AUTO
    """Shrink large images by halves, as training does, and only then bilinearly. Published AP does without."""
    clip_boxes: Scoring[bool | None] = None
    """Score boxes clipped to the image, as prediction gives them. Unset, they are, except on COCO's classes and with
    `recipe=yolox`: published AP is that of unclipped boxes."""
    rect_eval: Scoring[bool] = False
    """Pad each batch only as far as it needs. Published AP uses square inputs."""
    max_detections: Annotated[Scoring[Count], Field(ge=11)] = 100
    """How many detections of a class count in an image. Unset, it rises if the labels have more."""
    keypoint_sigmas: Scoring[Several[Factor]] = ()
    """How far each keypoint may be off in OKS, or one value for all. Unset, COCO's for its 17 points, and else 0.1."""
    scorer: Scoring[Choice[Literal["hotcoco", "pycocotools"]]] = "hotcoco"
    """The library that computes mAP: `hotcoco` or `pycocotools`."""
    bootstrap: Scoring[Natural] = 0
    """How many resamples give AP a confidence interval, in the report and in `detector eval`."""
    eval_interval: Count = AUTO
    """The epochs between two evaluations."""
    eval_batch_size: Device[BatchSize] = AUTO
    """The images at a time on each rank. Unset, 32, or 4 on a CPU."""

    # The run's folder
    exp_name: Machine[Text] = AUTO
    """The run's folder in `output_dir`. Unset, it is the name of the experiment's file, preset or class."""
    output_dir: Machine[Location] = "runs"
    """Where the folders of runs go."""
    print_interval: Count = 10
    """The steps between two log lines. Each epoch ends with one too."""
    checkpoint_epochs: Count = 1
    """Write a checkpoint after this many epochs, and around each evaluation."""
    checkpoint_minutes: Positive = 15.0
    """Write one after this many minutes too."""
    keep_checkpoints: Count = 2
    """How many checkpoints to keep for resuming, the latest included."""
    save_history_ckpt: bool = False
    """Also keep the weights of every evaluation."""
    report: Machine[bool] = True
    """Write the HTML report after training, and after `detector eval`."""
    trackers: Several[Choice[TrackerName]] = ()
    """`mlflow`, `wandb` or both, beside TensorBoard."""

    # The machine
    device: Machine[Text | None] = None
    """`cpu`, `cuda`, `cuda:N` or `mps`. Unset, CUDA, else MPS, else the CPU."""
    precision: Device[Choice[Precision]] = AUTO
    """`fp32`, or mixed precision: `bf16` or `fp16`. Unset, training uses bf16 on GPUs and CPUs that have it, fp16
    on other GPUs and fp32 elsewhere, and evaluation uses fp32."""
    channels_last: bool = True
    """Keep weights and batches in the channels-last memory format. MPS never does."""
    compile: bool = False
    """Fuse BatchNorm and SiLU with torch's compiler. It pays only in long runs."""
    num_threads: Device[Annotated[Count, Field(le=4096)]] = AUTO
    """torch's threads on each rank. On a CPU it decides the last bits, so a resumed run keeps it."""
    data_num_workers: Machine[Annotated[Natural, Field(le=1024)]] = AUTO
    """The loader's processes on each rank. Unset, up to 16 for an accelerator, and one for each 8 cores of a CPU."""
    worker_start_method: Machine[Choice[Literal["fork", "spawn", "forkserver"]] | None] = None
    """`fork`, `spawn` or `forkserver`. Unset, the system's."""
    cache: Machine[Choice[Literal["ram", "disk", "off"]] | None] = None
    """Keep decoded images in `ram` or on `disk`, or `off`. Unset, training keeps them in RAM if they fit easily."""
    dist_backend: Machine[Choice[Literal["nccl", "gloo"]] | None] = None
    """`nccl` or `gloo`. Unset, NCCL on GPUs."""
    stall_minutes: Positive = 30.0
    """How long without progress ends the run."""

    _derived: Mapping[str, tuple[Any, ...]] = {}
    """The settings that `resolve.py` has derived, each with the value that had been assigned before, if any."""
    _carried: frozenset[str] = frozenset()
    """Those of them that the user gave to the run whose weights this one starts from."""
    _typed: frozenset[str] | None = None
    """The settings that were typed on a command line, if the experiment comes from one."""
    _frozen = False
    """Whether these are a run's resolved settings."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Count whatever is assigned as given, even the very value that was derived."""
        if self._frozen and name in TYPES and value != getattr(self, name):
            raise frozen_error(name)
        if name in self._derived:
            vars(self)["_derived"] = {other: was for other, was in self._derived.items() if other != name}
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._frozen and name in TYPES:
            raise frozen_error(name)
        super().__delattr__(name)


def frozen_error(name: str) -> SettingError:
    """Return the refusal to change a setting in mid-run."""
    return SettingError(f"{name} cannot change once a run's settings are resolved. Set it in __init__.")


class Defaults:
    """The settings in a direct subclass replace our defaults, and like them give way to a checkpoint's."""


TYPES = {name: kind for name, kind in get_type_hints(Settings, include_extras=True).items() if name[0] != "_"}
SPLIT_PATHS = [f"{split}_{part}" for split in ("train", "val", "test") for part in ("ann", "images")]
DATA_PATHS = ["data_dir", "extra_data", "sources", *SPLIT_PATHS]


def in_scope(scope: Scope) -> set[str]:
    """Return the names of the settings that have this scope."""
    return {name for name, kind in TYPES.items() if scope in getattr(kind, "__metadata__", ())}


def followers(leader: str) -> set[str]:
    """Return the names of the settings whose saved values only hold for the saved value of this one."""
    notes = ((name, note) for name, kind in TYPES.items() for note in getattr(kind, "__metadata__", ()))
    return {name for name, note in notes if isinstance(note, Follows) and leader in note.leaders}


def is_given(exp: Settings, name: str) -> bool:
    """Whether the user gave this setting. A preset's base size is only a default, as is all in a `Defaults`."""
    owner = _owner(exp, name)
    is_base_size = name == "input_size" and owner is not exp and owner.__module__ == "detector.exp.presets"
    is_default = owner is Settings or is_base_size or Defaults in getattr(owner, "__bases__", ())
    is_derived = name in exp._derived and name not in exp._carried
    return not is_default and not is_derived and getattr(exp, name) is not None


def is_unset(exp: Settings, name: str) -> bool:
    """Whether this setting may still be derived: it has no value, or only the default that all experiments share."""
    return getattr(exp, name) is None or _owner(exp, name) is Settings


def _owner(exp: Settings, name: str) -> Any:
    return next(scope for scope in (exp, *type(exp).__mro__) if name in vars(scope))


def override(exp: Settings, name: str, value: Any) -> None:
    """Check and assign a setting, or a custom attribute that the experiment already has."""
    if name in TYPES:
        setattr(exp, name, checked(name, value))
    elif name in (custom := dict(_custom_attributes(exp))):
        setattr(exp, name, parsed_like(custom[name], name, value))
    else:
        hint = did_you_mean(name, [*TYPES, *custom]) or " docs/settings.md lists them all."
        raise SettingError(f"There is no setting {name!r}.{hint}")


def checked(name: str, value: Any) -> Any:
    """Return a setting's value as a plain value of its type. `auto` and `none` leave a setting unset."""
    default = getattr(Settings, name)
    means_unset = value is None or (isinstance(value, str) and value.lower() in ("", "none", "auto"))
    return default if means_unset and default in (None, ()) else convert(name, value, TYPES[name])


def normalize(exp: Settings) -> None:
    """Check the settings that were assigned directly, and store them as plain values of their types."""
    for name in TYPES:
        value = getattr(exp, name)
        # Validators are slow to build, and of our defaults only a path is not plain yet.
        if value is getattr(Settings, name) and not isinstance(value, str):
            continue
        if not _identical(plain := checked(name, value), value):
            setattr(exp, name, plain)


def warn_about_misspellings(exp: Settings, where: object) -> None:
    """Warn about attributes that look like settings. It is no error, since files may have their own."""
    for name, _ in _custom_attributes(exp):
        if hint := did_you_mean(name, TYPES, cutoff=0.8):
            logger.warning(f"{where}: {name!r} is not a setting, so it changes nothing by itself.{hint}")


def settings_of(exp: Settings) -> dict[str, Any]:
    """Return all that is saved with a run: the settings, and custom attributes that have plain values, less secrets."""
    custom = {
        name: without_secrets(name, value) for name, value in _custom_attributes(exp) if _is_plain(value)
    }
    return {name: getattr(exp, name) for name in TYPES} | custom


def without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as they may leave this machine. Any that holds a path is unset, whatever its name.

    A split's files within `data_dir` are named from there, so they are found wherever the dataset is.
    """
    settings, folder = dict(settings), settings.get("data_dir")
    for name in SPLIT_PATHS:
        if folder and (path := Path(settings.get(name) or "")).is_relative_to(folder):
            settings[name] = path.relative_to(folder).as_posix()
    unset = {
        name: () if isinstance(value, tuple) else None
        for name, value in settings.items()
        if holds_path(value) and name != "classes"  # Open Images has classes such as /m/01yrx.
    }
    return settings | unset


def _identical(plain: Any, value: Any) -> bool:
    """Equal in type too: a NumPy number equals a plain one, but cannot be saved."""
    if type(plain) is type(value) is tuple:
        return len(plain) == len(value) and all(map(_identical, plain, value))
    return type(plain) is type(value) and plain == value


def _custom_attributes(exp: Settings) -> Iterator[tuple[str, Any]]:
    scopes = (*type(exp).__mro__[::-1], exp)
    for name, value in {name: value for scope in scopes for name, value in vars(scope).items()}.items():
        if name not in TYPES and not name.startswith("_") and not hasattr(value, "__get__"):
            yield name, value


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
