"""`odet train`, under the name that MMDetection's users know."""

import sys

from odet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
