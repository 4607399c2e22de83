"""What the server of `forked` does once, so that none of its children has to."""

import gc
import os

import forked  # noqa: F401
import torch._dynamo  # noqa: F401

import odet

odet.setup(int(os.environ["SERVER_GENERATION"]))

import odet.training.run  # noqa: E402
from odet.checks import import_builtin_checks  # noqa: E402
from odet.checks.config.setting_names import framework_words  # noqa: E402

import_builtin_checks()
framework_words()
gc.freeze()  # A child's collector would write to every object, and so copy every page.
