"""`odet test`, under the name that MMDetection's users know."""

import sys

from odet.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
