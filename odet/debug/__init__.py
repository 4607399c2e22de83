"""What each debug flag does to a config."""

from odet.compat import setup

setup()
