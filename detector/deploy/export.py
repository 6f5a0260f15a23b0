"""Exporting a detector, with its data: for INT8's calibration, and to tell what the export costs in AP."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from loguru import logger
from torch import Tensor

from detector import distributed
from detector.choices import ExportFormat
from detector.deploy.calibration import calibration_images, images_of
from detector.deploy.graph import ExportPrecision, Form, has_raw_form
from detector.deploy.write import ExportRequest, check_request, format_of, size_of, write_export
from detector.errors import CheckpointError, DataError, RunError, UsageError
from detector.evaluation.candidate import with_origins
from detector.evaluation.compare import compare
from detector.evaluation.scores import FEWEST_RESAMPLES
from detector.exp import Exp
from detector.exp.derived import as_given
from detector.exp.settings import Scope, in_scope, is_given, without_paths
from detector.exp.trained import resolve_for_model
from detector.inference.detector import Detector
from detector.inference.export_backend import ExportBackend
from detector.inference.model_settings import OPTION_OF_SETTING
from detector.inference.torch_backend import TorchBackend
from detector.runtime.ownership import is_launched_rank
from detector.text import table

LARGE_LOSS = 0.01
"""An export that loses more AP than this gets a warning."""

_REMEDIES = {
    "int8": "Calibrate on images like those that it will see, with data_dir, or export in fp16.",
    "fp16": "Export in fp32.",
    "fp32": "Try another format or form.",
}
_TIMED_RUNS = 15


def export(
    detector: Detector,
    output: str | os.PathLike[str],
    *,
    form: Form | None = None,
    batch_size: int | None = 1,
    opset: int | None = None,
    input_name: str | None = None,
    output_name: str | None = None,
    format: ExportFormat | None = None,
    precision: ExportPrecision = "fp32",
    data_dir: str | os.PathLike[str] | None = None,
    exp: Exp | None = None,
    score: bool = True,
    symmetric: bool = False,
) -> Path:
    """Write a detector for another runtime, file or folder, once that has been run and agrees with PyTorch.

    `format` defaults to what `output` ends in. `form` is "raw" as YOLOX's deployments read it, "decoded", or "nms"
    with the detector's thresholds built in: by default "raw", unless the model has a `decode` of its own.
    Rotated boxes, keypoints and masks have only "decoded". A `batch_size` of None takes any. ONNX has opset 18 and
    the names "images" and "output" unless given others. Its INT8 is for CPUs, or with `symmetric` for TensorRT.

    The data is `data_dir`, else that of `exp`, else the run's own. INT8 is calibrated on its training images. With
    `score`, a table of AP, time and size on its validation images is logged, beside the checkpoint's.
    """
    if not isinstance(detector.backend, TorchBackend):
        raise CheckpointError(f"{detector.path} is an export already. Give the checkpoint that it came from.")
    path, form = Path(output), form or ("raw" if has_raw_form(detector.backend.model) else "decoded")
    given = {
        "opset": opset,
        "input_name": input_name,
        "output_name": output_name,
        "symmetric": symmetric or None,
    }
    for_onnx = {name: value for name, value in given.items() if value is not None}
    request = ExportRequest(
        path,
        format or format_of(path),
        form=form,
        precision=precision,
        batch_size=batch_size,
        onnx_options=for_onnx,
    )
    check_request(request, detector)
    exp = as_given(exp or Exp())
    if data_dir:
        exp.update(data_dir=data_dir)
    detector = replace(detector, info=with_origins(detector))
    resolved = resolve_for_model(exp, detector.info.settings, detector.backend.device.type)
    has_data = resolved.data_dir or resolved.sources or type(exp).find_data is not Exp.find_data
    if precision == "int8" and not has_data:
        raise DataError(f"INT8 needs images to calibrate on, and {detector.path} names none. Give data_dir.")

    calibration = calibration_images(resolved, detector.options) if precision == "int8" else None
    portable = replace(detector.info, settings=_portable_settings(detector, exp))
    write_export(request, replace(detector, info=portable), calibration)
    if not score:
        return path
    if not has_data:
        logger.info("To see what the export costs in AP, give data_dir.")
    elif is_launched_rank() or distributed.is_active():
        # Evaluation would wait for ranks that may never come.
        logger.info("To see what the export costs in AP, evaluate it outside of this distributed run.")
    else:
        try:
            _log_cost(request, detector, exp, resolved)
        except (UsageError, RunError) as error:  # A model is often exported where its data is not.
            logger.warning(f"The export was written, but not scored: {error}")
    return path


def _portable_settings(detector: Detector, exp: Exp) -> dict[str, Any]:
    """Return the settings that an export carries: the model's and those given, without this machine's paths."""
    given = {
        name: getattr(exp, name) for name in in_scope(Scope.SCORING) - {"test_conf"} if is_given(exp, name)
    }
    settings = {"flip_prob": exp.flip_prob, "vflip_prob": exp.vflip_prob, **detector.info.settings, **given}
    settings = without_paths(settings | {"test_tile": detector.options.tile})
    kept = settings.keys() - {"data_dir", "extra_data", "sources", "rect_eval"}
    return {name: settings[name] for name in sorted(kept) if settings[name] is not None}


def weights_size(detector: Detector) -> int:
    """Return the bytes of a checkpoint's weights. Its file may also hold an optimizer's state."""
    assert isinstance(detector.backend, TorchBackend)
    model = detector.backend.model
    return sum(weight.nbytes for weight in (*model.parameters(), *model.buffers()))


def milliseconds(
    detectors: list[Detector], images: Tensor, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return each detector's median time for an image of this batch, from pixels to detections. They take turns."""
    times: list[list[float]] = [[] for _ in detectors]
    for _ in range(_TIMED_RUNS):
        for detector, own in zip(detectors, times, strict=True):
            started = clock()
            detector.backend.detect(images, detector.options)
            own.append(1000 * (clock() - started) / len(images))
    return [median(own) for own in times]


def _log_cost(request: ExportRequest, detector: Detector, exp: Exp, resolved: Exp) -> None:
    """Score and time the checkpoint and the export alike, and warn if the export lost much."""
    assert isinstance(detector.backend, TorchBackend)
    logger.info("Scoring the checkpoint and the export, which `score=False` skips.")
    backend = ExportBackend(request.path)
    original = replace(
        detector, backend=replace(detector.backend, precision="fp32", built_in=backend.built_in)
    )
    exported = replace(detector, backend=backend, path=request.path)
    confidence = (
        max(backend.built_in.thresholds(len(detector.classes))) if backend.built_in else Exp.test_conf
    )
    settings = {name: getattr(detector.options, option) for name, option in OPTION_OF_SETTING.items()}
    settings |= {
        "test_conf": confidence,
        "device": str(detector.backend.device),
        "rect_eval": False,
        "precision": "fp32",
    }
    # Without workers, a script that only exports needs no `if __name__ == "__main__"`.
    comparison = compare(
        [original, exported], as_given(exp, data_num_workers=0, bootstrap=FEWEST_RESAMPLES, **settings)
    )
    before, after = (model.ap for model in comparison.models)

    image = images_of(resolved, "val", detector.options, 1)
    times = milliseconds([original, exported], image.expand(request.batch_size or 1, -1, -1, -1))
    columns = {
        "": [detector.path.name, request.path.name],
        "runtime": [f"PyTorch ({detector.backend.device})", f"{backend.runtime.name} ({backend.device})"],
        "precision": ["fp32", request.precision],
        "AP": [f"{ap:.3f}" for ap in (before, after)],
        "ms/image": [f"{each:.1f}" for each in times],
        "MB": [f"{size / 1e6:.1f}" for size in (weights_size(detector), size_of(request.path))],
    }
    rows = [columns, *zip(*columns.values(), strict=True)]
    logger.info(f"On {comparison.data}, at confidence {confidence:g}:\n{table(rows)}")
    if before - after > LARGE_LOSS:
        logger.warning(f"The export loses {before - after:.3f} AP. {_REMEDIES[request.precision]}")
