"""Send what libraries print to the log."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from mmdet.utils import get_root_logger


@contextmanager
def prints_logged() -> Iterator[None]:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        if text := printed.getvalue().strip():
            get_root_logger().info(text)
