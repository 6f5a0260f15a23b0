"""`detector predict`, under the name and with the flags that YOLOX's users know."""

import sys

from detector.cli import main
from detector.cli.yolox_scripts import demo_command

if __name__ == "__main__":
    main(demo_command(sys.argv[1:]))
