"""`detector eval`, under the name that YOLOX's users know."""

import sys

from detector.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
