"""Send MMEngine's log, which bypasses Python's loggers, to the one that odet handles."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from mmengine.logging import MMLogger

_TARGET = logging.getLogger("mmengine")
# Warnings about the frameworks' own code, or about what odet takes care of.
_NOT_FOR_THE_USER = re.compile(
    r"\"(FileClient|HardDiskBackend)\"|Advance dataloader|Resumed iteration number|The prefix is"
    r"|.*(is duplicate\. It is skipped|is skipped since its requires_grad|is not a meta file)"
    r"|Failed to search registry|The testing results of the whole|`save_param_scheduler`"
    r"|Gradient accumulative|Since `metrics` is an empty",
)


class _Forwarder(MMLogger):
    def __init__(self, name: str = "odet") -> None:
        super().__init__(name)
        self.handlers.clear()
        self._warnings: set[str] = set()

    def isEnabledFor(self, level: int) -> bool:  # noqa: N802
        return _TARGET.isEnabledFor(level)

    def callHandlers(self, record: logging.LogRecord) -> None:  # noqa: N802
        if record.levelno >= logging.WARNING:
            if (text := record.getMessage()) in self._warnings or _NOT_FOR_THE_USER.match(text):
                record.file_only = True
            self._warnings.add(text)
        _TARGET.handle(record)


def logger() -> logging.Logger:
    return MMLogger.get_current_instance()


@contextmanager
def without_own_log_handlers(names: Iterable[str]) -> Iterator[None]:
    # The newest instance is the current one.
    with patch.dict(MMLogger._instance_dict, {"mmengine": _Forwarder()}, clear=True):
        yield
