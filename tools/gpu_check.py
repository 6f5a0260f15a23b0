"""Prove in under 9 minutes that detector trains, evaluates, stops, resumes and exports on this machine's GPU.

    python tools/gpu_check.py [--output FOLDER] [--only PART,...] [device=cpu] [key=value ...]

It needs no network. DETECTOR_TEST_DATA names a folder with bccd/, coco/ and weights/yolox_nano.pth; without
it, nano trains from scratch on drawn shapes. Each part runs the `detector` command in processes of its own, and
one that fails or times out does not stop the others. Settings other than the device go to every training run.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import psutil

ROOT = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL = 520
SECONDS_TO_EXIT = 10

EPOCHS = 3
# What the fine-tuning part scores with device=cpu, and how far seeds and mixed precision may move it.
CPU_AP, TRAINING_TOLERANCE = 0.597, 0.05
# What the reference implementation scores with the released nano on the 200 photos of coco/.
REFERENCE_AP, EVALUATION_TOLERANCE = 0.3168, 0.01


class Failed(Exception):
    """A part ran, and its result is wrong."""


class Skipped(Exception):
    """A part cannot run here."""


@dataclass
class Check:
    """What the parts share, and how they run commands."""

    output: Path
    scratch: Path
    device: str
    settings: list[str]
    real_data: Path | None
    part: str = ""
    deadline: float = 0.0

    @property
    def log(self) -> Path:
        return self.output / f"{self.part}.log"

    def real(self, name: str) -> Path | None:
        """Return this file or folder of the real data, if it is there."""
        if self.real_data and (self.real_data / name).exists():
            return self.real_data / name
        return None

    def dataset(self) -> Path:
        """Return BCCD, or else drawn shapes."""
        if photos := self.real("bccd"):
            return photos
        drawn = self.scratch / "shapes"
        if not drawn.exists():
            draw = (
                "import pathlib, sys; from detector.datasets.synthetic import draw_shapes; "
                "draw_shapes(pathlib.Path(sys.argv[1]), train=200, val=40, size=480)"
            )
            self.run(["-c", draw, drawn])
        return drawn

    def detector(self, command: str, *words: object) -> list[object]:
        """Return Python's arguments for `detector train` or `detector eval` on one device."""
        return ["-m", "detector", command, "-d", 1, f"device={self.device}", *words]

    def training(self, folder: Path, *words: object) -> list[object]:
        """Return Python's arguments for a training run into `folder`."""
        place = f"data_dir={self.dataset()}", f"output_dir={folder.parent}", f"exp_name={folder.name}"
        return self.detector("train", *place, "seed=0", *words, *self.settings)

    def fine_tuning(self, folder: Path) -> list[object]:
        """Return Python's arguments for the main job: nano with default settings, for a few epochs."""
        weights = self.real("weights/yolox_nano.pth")
        start = ["-c", weights] if weights else []
        return self.training(folder, "-n", "yolox-nano", *start, f"max_epoch={EPOCHS}")

    @contextmanager
    def started(self, arguments: list[object]) -> Iterator[subprocess.Popen]:
        """Start Python with its output in the part's log. Neither it nor its workers outlive the block."""
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"DETECTOR_CACHE": str(self.scratch / "cache"), "PYTHONUTF8": "1"}
        with self.log.open("a", encoding="utf-8") as log:
            print("$", shlex.join(command), file=log, flush=True)
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
        try:
            yield process
        finally:
            if process.poll() is None:
                end_with_children(process)

    def wait(self, process: subprocess.Popen, until: Callable[[], object] = lambda: False) -> None:
        """Wait for the process to end, or for `until` to hold. Raise TimeoutError at the part's deadline."""
        while process.poll() is None and not until():
            if time.monotonic() > self.deadline:
                raise TimeoutError
            time.sleep(0.05)

    def run(self, arguments: list[object]) -> None:
        """Run Python to its end, which must be a success."""
        with self.started(arguments) as process:
            self.wait(process)
        if process.returncode:
            raise self.ended(process)

    def ended(self, process: subprocess.Popen) -> Failed:
        return Failed(f"exit status {process.returncode}: {self.last_line()}")

    def last_line(self) -> str:
        return self.log.read_text("utf-8", "replace").strip().splitlines()[-1]

    def evaluate(self, *words: object) -> float:
        """Return the AP that `detector eval` gives."""
        scores = self.output / f"{self.part}.json"
        self.run(self.detector("eval", *words, "report=false", "--json", scores))
        return json.loads(scores.read_text("utf-8"))["stats"][0]


def end_with_children(process: subprocess.Popen) -> None:
    """Ask a process to stop, and then kill what is left of it."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_EXIT)
    for each in (process, *children):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def rows(folder: Path, having: str) -> list[dict]:
    """Return the whole rows of a run's metrics.jsonl that have this key."""
    path = folder / "metrics.jsonl"
    lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if row.get(having) is not None]


def require(condition: bool, result: str) -> str:
    """Return the result, or fail with it."""
    if not condition:
        raise Failed(result)
    return result


def doctor(check: Check) -> str:
    check.run(["-m", "detector", "doctor", "--device", check.device])
    return check.last_line()


def fine_tune(check: Check) -> str:
    folder = check.output / "fine-tune"
    check.run(check.fine_tuning(folder))
    ap = rows(folder, "ap")[-1]["ap"]
    if check.real("bccd") and check.real("weights/yolox_nano.pth") and not check.settings:
        return require(ap > CPU_AP - TRAINING_TOLERANCE, f"AP {ap:.3f} on BCCD; the CPU's is {CPU_AP:.3f}")
    # The final phase adds the L1 term, so the total is not comparable from start to end.
    first, *_, last = (row["obj_loss"] for row in rows(folder, "obj_loss"))
    result = f"AP {ap:.3f}, objectness loss from {first:.2f} to {last:.2f}; no CPU figure for this data and settings"
    return require(last < first, result)


def evaluate(check: Check) -> str:
    folder = check.output / "fine-tune"
    if not rows(folder, "ap"):
        raise Skipped("fine-tune left no checkpoint")
    ap, best = check.evaluate("-c", folder / "best_ckpt.pth"), max(row["ap"] for row in rows(folder, "ap"))
    return require(abs(ap - best) < EVALUATION_TOLERANCE, f"AP {ap:.3f}; training reported {best:.3f}")


def export(check: Check) -> str:
    folder = check.output / "fine-tune"
    if not rows(folder, "ap"):
        raise Skipped("fine-tune left no checkpoint")
    # torch's own format needs no extra. It runs on the CPU.
    check.run(["-m", "detector", "export", "-c", folder, "--format", "pt2", "--no-score"])
    ap = check.evaluate("-c", folder / "best_ckpt.pt2", "device=cpu")
    best = max(row["ap"] for row in rows(folder, "ap"))
    return require(abs(ap - best) < EVALUATION_TOLERANCE, f"AP {ap:.3f}; training reported {best:.3f}")


def stop_and_resume(check: Check) -> str:
    folder = check.output / "resume"
    with check.started(check.fine_tuning(folder)) as process:
        check.wait(process, until=(folder / "latest_ckpt.pth").exists)
        if process.poll() is not None:
            raise check.ended(process)
        process.terminate()  # On Windows this kills it, and the epoch's checkpoint must do.
        check.wait(process)
    if os.name == "posix" and process.returncode != 128 + signal.SIGTERM:
        raise check.ended(process)
    before = rows(folder, "loss")
    check.run([*check.fine_tuning(folder), "--resume"])
    after, ap = rows(folder, "loss"), rows(folder, "ap")[-1]["ap"]
    # A row holds timings, so a run that started over would not repeat it.
    require(after[0] == before[0], "the run started over")
    require(len(after) > len(before), "the run was over before it could be stopped")
    result = f"stopped after step {before[-1]['step']} of {after[-1]['step']}, resumed to AP {ap:.3f}"
    unbroken = rows(check.output / "fine-tune", "ap")
    if not unbroken or unbroken[-1]["step"] != after[-1]["step"]:
        return result
    tolerance = 0 if check.device == "cpu" else TRAINING_TOLERANCE  # A GPU's sums have no fixed order.
    return require(abs(ap - unbroken[-1]["ap"]) <= tolerance, f"{result}; unbroken, {unbroken[-1]['ap']:.3f}")


def released_weights(check: Check) -> str:
    weights, photos = check.real("weights/yolox_nano.pth"), check.real("coco")
    if not (weights and photos):
        raise Skipped("needs weights/yolox_nano.pth and coco/ in DETECTOR_TEST_DATA")
    ap = check.evaluate("-n", "yolox-nano", "-c", weights, f"data_dir={photos}")
    result = f"AP {ap:.4f}; the reference's is {REFERENCE_AP}"
    return require(abs(ap - REFERENCE_AP) < EVALUATION_TOLERANCE, result)


def cuda_tests(check: Check) -> str:
    if not check.device.startswith("cuda"):
        raise Skipped("they need CUDA")
    if find_spec("pytest") is None or find_spec("hypothesis") is None:
        raise Skipped("they need pytest and hypothesis")
    # Compiling takes minutes, and has parts of its own.
    check.run(["-m", "pytest", "-q", "-m", "cuda", "-k", "not compile", "-p", "no:cacheprovider"])
    return require("passed" in check.last_line(), check.last_line())


def speed(check: Check, model: str, compiled: bool) -> str:
    """Train under the default recipe, and take medians over the later half of the readings.

    The earlier half holds the workers' start, and most of cuDNN's tuning for each multiscale size.
    """
    batch, steps_per_reading, seconds = (4, 1, 15) if check.device == "cpu" else (32, 10, 35)
    folder = check.scratch / check.part
    endless = "max_epoch=3000", "eval_interval=3000", "checkpoint_epochs=3000"
    words = "-n", f"yolox-{model}", f"batch_size={batch}", f"print_interval={steps_per_reading}", *endless
    readings, began = partial(rows, folder, "images_per_second"), time.monotonic()
    with check.started(check.training(folder, *words, f"compile={compiled}")) as process:
        with suppress(TimeoutError):
            check.wait(process, until=readings)
            first = time.monotonic()
            check.wait(process, until=lambda: time.monotonic() > first + seconds and len(readings()) >= 4)
        if process.poll() is not None:
            raise check.ended(process)
        taken = readings()
    if len(taken) < 4:
        raise Skipped("the time ran out while compiling") if compiled else TimeoutError
    later = taken[len(taken) // 2 :]
    rate, waiting = (median(row[key] for row in later) for key in ("images_per_second", "data_wait"))
    return (
        f"{rate:.1f} images/s, data wait {waiting:.0%} ({len(later)} readings; "
        f"the first came after {first - began:.0f} s)"
    )


# Each with the most seconds that it may take. The main job comes first, and compiling gets what is left.
PARTS: dict[str, tuple[Callable[[Check], str], int]] = {
    "doctor": (doctor, 60),
    "fine-tune": (fine_tune, 180),
    "evaluate": (evaluate, 60),
    "resume": (stop_and_resume, 200),
    "export": (export, 90),
    "released-weights": (released_weights, 60),
    "speed-nano": (partial(speed, model="nano", compiled=False), 80),
    "speed-s": (partial(speed, model="s", compiled=False), 80),
    "cuda-tests": (cuda_tests, 150),
    "speed-s-compiled": (partial(speed, model="s", compiled=True), SECONDS_IN_ALL),
    "speed-nano-compiled": (partial(speed, model="nano", compiled=True), SECONDS_IN_ALL),
}


def run_part(check: Check, name: str, end: float) -> dict[str, object]:
    """Run one part within its own limit and the whole check's, and say how it went."""
    part, limit = PARTS[name]
    began = time.monotonic()
    check.part, check.deadline = name, min(began + limit, end)
    try:
        if began >= end:
            raise Skipped("no time was left") if name.endswith("compiled") else TimeoutError
        status, result = "passed", part(check)
    except Skipped as reason:
        status, result = "skipped", str(reason)
    except TimeoutError:
        status, result = "timed out", f"see {check.log.name}"
    except Failed as reason:
        status, result = "failed", str(reason)
    except Exception as error:  # Such as a missing file of results. The other parts must still run.
        status, result = "failed", repr(error)
    return {"part": name, "status": status, "seconds": round(time.monotonic() - began), "result": result}


def main(argv: list[str] | None = None) -> int:
    """Run the parts, writing the summary after each, and return 0 unless one failed or timed out."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, help="a new folder (default: runs/gpu-check/DATE-TIME)")
    parser.add_argument("--only", default=",".join(PARTS), metavar="PART,...", help=f"of {', '.join(PARTS)}")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="device is cuda unless given")
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.only.split(",")) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. The parts are {', '.join(PARTS)}.")
    output = (args.output or Path("runs/gpu-check", time.strftime("%Y%m%d-%H%M%S"))).resolve()
    if output.exists() and any(output.iterdir()):
        parser.error(f"{output} is not empty. Name a new folder.")
    output.mkdir(parents=True, exist_ok=True)
    named = [word.removeprefix("device=") for word in args.settings if word.startswith("device=")]
    device = named[-1] if named else "cuda"
    settings = [word for word in args.settings if not word.startswith("device=")]
    data = os.environ.get("DETECTOR_TEST_DATA")

    end, outcomes = time.monotonic() + SECONDS_IN_ALL, []
    lines = ["| Part | Status | Seconds | Result |", "|---|---|---|---|"]
    print(*lines, sep="\n", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = Check(output, Path(scratch), device, settings, Path(data).resolve() if data else None)
        for name in [name for name in PARTS if name in args.only.split(",")]:
            outcomes.append(run_part(check, name, end))
            lines.append("| {part} | {status} | {seconds} | {result} |".format(**outcomes[-1]))
            print(lines[-1], flush=True)
            (output / "summary.md").write_text("\n".join(lines) + "\n", "utf-8")
            (output / "summary.json").write_text(json.dumps(outcomes, indent=2) + "\n", "utf-8")
    print(f"\nThe results are in {output}. doctor.log names the machine.")
    return int(any(outcome["status"] in ("failed", "timed out") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
