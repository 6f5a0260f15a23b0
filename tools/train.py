"""`detector train`, under the name that YOLOX's users know."""

import sys

from detector.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
