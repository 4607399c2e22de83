"""Build and run a detector's training and evaluation on MMCV's runners."""

from odet.compat import setup

setup()
