"""Training speed beside the reference's on one GPU: the published recipe at one size, on drawn images.

    python tools/benchmarks/gpu.py [--batch 32]

The reference is measured if `speed.py` has installed it, or with --install-peer. It needs Linux, and ends
within 8 minutes. The default recipe's speed, eager and compiled, is measured by tools/gpu_check.py.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import harness
import torch

from detector.datasets.synthetic import draw_shapes
from detector.resources import default_workers

BUDGET_SECONDS = 450
RUNS = [
    ("detector", "ours", []),
    ("detector, prefetcher off", "ours", ["--no-prefetch"]),
    ("reference, fp16", "peer", []),
]


def draw_like_coco(folder: Path, images: int, size: int) -> None:
    """Draw a dataset under COCO's names. Each image is listed many times, to make one long epoch."""
    draw_shapes(folder, train=0, val=100, size=size)
    (folder / "val").rename(folder / "val2017")
    [drawn] = folder.glob("annotations/*")
    content = json.loads(drawn.read_text())
    drawn.unlink()
    pictures, boxes = content["images"], content["annotations"]
    content["images"], content["annotations"] = [], []
    for copy in range(-(-images // len(pictures))):
        for image in pictures:
            name = f"{copy}_{image['file_name']}"
            (folder / "val2017" / name).hardlink_to(folder / "val2017" / image["file_name"])
            content["images"].append(image | {"id": image["id"] + copy * len(pictures), "file_name": name})
        for box in boxes:
            moved = {
                "id": len(content["annotations"]) + 1,
                "image_id": box["image_id"] + copy * len(pictures),
            }
            content["annotations"].append(box | moved)
    content["categories"] += [
        {"id": n, "name": f"unused {n}"} for n in range(len(content["categories"]) + 1, 81)
    ]
    (folder / "annotations/instances_val2017.json").write_text(json.dumps(content))


def main(args: argparse.Namespace, folder: Path) -> None:
    deadline = time.monotonic() + BUDGET_SECONDS
    # Long, so that the batches which workers queue up while kernels are tuned are used up.
    warmup = args.steps // 2
    draw_like_coco(folder, (warmup + args.steps + 2) * args.batch, args.size)
    device = torch.device(args.device)
    words = ["training", "--data", folder, "--warmup", warmup, "--workers", default_workers(device.type)]
    words += [
        word
        for name in ("model", "size", "batch", "steps", "device")
        for word in (f"--{name}", vars(args)[name])
    ]
    card = torch.cuda.get_device_name() if device.type == "cuda" else "No GPU"
    print(f"{card}; {harness.machine()}; {args.model} at {args.size}, batch {args.batch}\n")
    print("| Trainer | Images/s | Waiting for data | First step after, s |\n|---|---|---|---|")
    for title, side, options in RUNS:
        if side == "peer" and not harness.peer_is_installed():
            continue
        try:
            figures = harness.measure(side, words + options, seconds=deadline - time.monotonic())
        except (TimeoutError, RuntimeError) as error:
            print(f"| {title} | {str(error).splitlines()[-1]} | | |", flush=True)
            continue
        waiting = f"{figures['data_wait']:.0%}" if "data_wait" in figures else ""
        print(
            f"| {title} | {figures['images_per_second']:.1f} | {waiting} | {figures['first_step_s']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="s")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries out the benchmark"
    )
    parser.add_argument("--install-peer", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if arguments.install_peer:
        harness.install_peer()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, Path(scratch))
