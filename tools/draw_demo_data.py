"""Draw the demo's dataset: python tools/draw_demo_data.py FOLDER"""

import sys
from pathlib import Path

from detector.datasets.synthetic import draw_shapes

if __name__ == "__main__":
    print(f"Drew {draw_shapes(Path(sys.argv[1]), train=1600, val=100, test=200, size=128)}")
