"""Whether scripts written for YOLOX give the same numbers on our stand-ins. It exits with 1 if they do not.

    python tools/benchmarks/peer_scripts.py COCO_FOLDER yolox_nano.pth [--images 20]

Each script of tests/compat/scripts runs unchanged, once on the reference and once after `detector.compat.install()`.
The reference is Megvii's own release 0.3.0 here, since the maintained packaging has renamed what scripts import.
"""

import argparse
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from collections import defaultdict
from pathlib import Path

import harness
import numpy as np

SCRIPTS = harness.HERE.parents[1] / "tests/compat/scripts"
TOLERANCE = 0.01
"""In pixels for boxes, where fp32's rounding is largest."""

_RUN = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
_OURS = "import detector.compat; detector.compat.install()"
# No release on the index has 2021's `preproc`. Its pixels live on in the `legacy` option of ValTransform.
_PEER = """
import yolox.data.data_augment as module
present = module.preproc
def either(image, size, *statistics):
    if len(statistics) < 2:
        return present(image, size, *statistics)
    return module.ValTransform(legacy=True)(image, None, size)[0], present(image, size)[1]
module.preproc = either
"""


def install_reference(folder: Path) -> Path:
    """Unpack it into an environment that borrows our libraries, and return its Python. Nothing is compiled."""
    if not (folder / ".ready").exists():
        venv.create(folder, clear=True, symlinks=True)
        [packages] = folder.glob("lib/python*/site-packages")
        pip, alone = [sys.executable, "-m", "pip", "--quiet"], "--no-deps"
        subprocess.run([*pip, "install", alone, "--target", packages, "thop", "tabulate", "tqdm"], check=True)
        subprocess.run(
            [*pip, "download", alone, "--no-build-isolation", "-d", folder, "yolox==0.3.0"], check=True
        )
        with tarfile.open(folder / "yolox-0.3.0.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        (packages / "borrowed.pth").write_text(f"{folder / 'yolox-0.3.0'}\n{sysconfig.get_path('purelib')}")
        (folder / ".ready").touch()
    return folder / "bin/python"


def run(python: Path | str, prelude: str, script: Path, *words: object) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "found.npz")
        command = [python, "-c", f"{prelude}\n{_RUN}", script, *map(str, words), output]
        subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        with np.load(output) as arrays:
            return dict(arrays)


def difference(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return np.inf
    return float(np.nan_to_num(np.abs(ours.astype(float) - theirs), nan=np.inf).max(initial=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("coco", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--environment", type=Path, default=harness.PEER_ENVIRONMENT / "megvii")
    args = parser.parse_args()
    peer, worst = install_reference(args.environment.absolute()), 0.0
    for script in sorted(SCRIPTS.glob("*.py")):
        words = args.weights.absolute(), args.coco.absolute(), args.images
        ours, theirs = run(sys.executable, _OURS, script, *words), run(peer, _PEER, script, *words)
        groups = defaultdict(list)
        for key in sorted(ours.keys() | theirs.keys()):
            groups[key.partition("/")[0]].append(key)
        for group, keys in groups.items():
            largest, where = max((difference(ours.get(key), theirs.get(key)), key) for key in keys)
            rows = sum(len(theirs.get(key, ())) for key in keys)
            print(f"{script.name}, {group}: {rows:,} rows differ by at most {largest:.1e} ({where})")
            worst = max(worst, largest)
    sys.exit(not worst < TOLERANCE)
