"""Every setting, with its type and default. `docs/settings.md` is the reference."""

from typing import Annotated, Any, Literal

from detector.data.erasing import EraseMode
from detector.datasets import DEFAULT_VAL_FRACTION
from detector.devices import Precision
from detector.exp.values import (
    Count,
    InputSize,
    Limits,
    Location,
    Natural,
    NonNegative,
    Positive,
    Probability,
    Range,
)
from detector.models.blocks import Activation
from detector.optim.optimizers import OptimizerType
from detector.optim.schedules import ScheduleName
from detector.reporting.trackers import Tracker

AUTO: Any = None
"""Left unset: derived from the data, the run's length and the machine before anything reads it."""


class Settings:
    # Model
    num_classes: Count = AUTO
    depth: Positive = 1.0
    width: Annotated[float, Limits(1 / 32)] = 1.0
    depthwise: bool = False
    act: Activation = "silu"
    backbone: str = "cspdarknet"
    """Or "darknet53", or the name of a timm model."""
    pretrained_backbone: bool = AUTO
    legacy: bool = AUTO
    """RGB with ImageNet's normalisation, for weights from before August 2021."""

    # Data
    data_dir: Location = AUTO
    train_ann: str = AUTO
    val_ann: str = AUTO
    test_ann: str = AUTO
    train_images: str = AUTO
    val_images: str = AUTO
    test_images: str = AUTO
    classes: tuple[str, ...] = ()
    """Train on these classes only."""
    repeat_threshold: Probability = 0.0
    """Repeat the images of classes that fewer than this share of the images show."""
    val_fraction: Annotated[float, Limits(0.001, 0.9)] = DEFAULT_VAL_FRACTION
    """The share of train that is held out when there is no validation split."""
    max_unreadable: Probability = 0.01
    sources: tuple[Location, ...] = ()
    """Several data sets to train on together, in place of `data_dir`."""
    source_weights: tuple[Positive, ...] = ()
    rank_groups: bool = False
    """Share out the sources among the ranks, instead of among the steps."""
    buckets: Literal["none", "aspect", "boxes"] = "none"
    bucket_sizes: tuple[InputSize, ...] = ()

    # Sizes, as (height, width)
    input_size: InputSize = (640, 640)
    multiscale_range: Natural = AUTO
    random_size: Annotated[tuple[Count, Count], "ascending"] = AUTO
    """The least and greatest training height, in strides of 32."""
    multiscale_interval: Count = AUTO
    fixed_size_epochs: Natural = AUTO
    """How many final epochs stay at `input_size`."""

    # Augmentation
    mosaic_prob: Probability = AUTO
    mosaic_scale: Range = AUTO
    mosaic_pivot: Literal["corner", "centre"] = AUTO
    degrees: Annotated[float, Limits(0, 180)] = AUTO
    translate: Probability = 0.1
    shear: Annotated[float, Limits(0, 40)] = AUTO
    min_visibility: Probability = AUTO
    """Boxes that keep less than this share of their area are not labelled."""
    enable_mixup: bool = AUTO
    mixup_prob: Probability = 1.0
    mixup_scale: Range = (0.5, 1.5)
    hsv_prob: Probability = 1.0
    flip_prob: Probability = 0.5
    re_prob: Probability = 0.0
    """Random erasing."""
    re_mode: EraseMode = "const"
    re_count: Count = 1

    # Training
    recipe: Literal["auto", "yolox"] = "auto"
    max_epoch: Count = 300
    batch_size: Count = AUTO
    """Images in one optimiser step, over all ranks."""
    auto_batch: bool = False
    """Choose an unset `batch_size` from the device's memory."""
    accumulate: Count = 1
    """Each rank works through its share of a batch in this many parts, to save memory."""
    warmup_epochs: NonNegative = AUTO
    no_aug_epochs: Natural = AUTO
    """How many final epochs go without mosaic and mixup, and with the L1 loss."""
    optimizer_type: OptimizerType = AUTO
    lr: NonNegative = AUTO
    """The peak rate: `basic_lr_per_img` × `batch_size`."""
    basic_lr_per_img: NonNegative = AUTO
    backbone_lr_scale: NonNegative = AUTO
    class_lr_scale: NonNegative = AUTO
    """The rates of the backbone without its neck, and of the class outputs, as multiples of `lr`."""
    warmup_lr: NonNegative = 0.0
    min_lr_ratio: Probability = 0.05
    scheduler: ScheduleName = AUTO
    milestones: tuple[Positive, ...] = ()
    gamma: Positive = 0.1
    momentum: Annotated[float, Limits(0, 0.9999)] = 0.9
    weight_decay: NonNegative = AUTO
    max_grad_norm: NonNegative = 0.0
    ema: bool = True
    ema_images: Positive = AUTO
    """How many images the moving average spans."""
    ema_ramp: Positive = AUTO
    patience: Natural = 0
    """After this many epochs without a better AP, jump to the final epochs. 0 never does."""
    time_budget: NonNegative = 0.0
    """Minutes into which the whole schedule is fitted. 0 sets no limit."""
    freeze: tuple[str, ...] = ()
    """Names of modules that do not learn."""
    box_prior: NonNegative = AUTO
    """The side in pixels of the boxes that a new head predicts. 0 means one stride."""
    class_prior: Annotated[float, Limits(0, 0.99)] = AUTO
    """The score that a new class starts with, whatever the image. 0 means 0.01 and random weights."""
    sync_bn: bool = False
    max_skipped_steps: Count = 25
    """How many non-finite steps in a row end the run."""
    seed: Natural = AUTO

    # Evaluation
    test_size: InputSize = AUTO
    test_conf: Probability = 0.01
    nmsthre: Probability = 0.65
    multi_label: bool = AUTO
    """Let an anchor give a detection for every class above `test_conf`, not only its best."""
    rect_eval: bool = False
    max_detections: Annotated[int, Limits(11)] = 100
    scorer: Literal["hotcoco", "pycocotools"] = "hotcoco"
    bootstrap: Natural = 0
    """How many resamples give AP a confidence interval, in the report and in `detector eval`."""
    eval_interval: Count = AUTO
    eval_batch_size: Count = AUTO

    # The run's folder
    exp_name: str = AUTO
    output_dir: Location = "runs"
    print_interval: Count = 10
    checkpoint_epochs: Count = 1
    checkpoint_minutes: Positive = 15.0
    keep_checkpoints: Count = 2
    save_history_ckpt: bool = False
    report: bool = True
    """Write the HTML report after training, and after `detector eval`."""
    trackers: tuple[Tracker, ...] = ()
    """Beside TensorBoard."""

    # The machine
    device: str = AUTO
    precision: Precision = AUTO
    channels_last: bool = True
    compile: bool = False
    num_threads: Count = AUTO
    data_num_workers: Natural = AUTO
    worker_start_method: Literal["fork", "spawn", "forkserver"] = AUTO
    cache: Literal["ram", "disk"] = AUTO
    dist_backend: Literal["nccl", "gloo"] = AUTO
    stall_minutes: Positive = 30.0
