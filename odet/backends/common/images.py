"""Hold MMDetection's image loaders to odet's limits, so that no file can exhaust the memory."""

import io
from typing import Any

import mmcv

from odet.backends.common import PatchedModule
from odet.data.images import require_within_limits


def limit_decoding(loading: Any) -> None:
    """`loading` is the module that has the loaders."""
    loading.mmcv = PatchedModule(mmcv, imfrombytes=_decode)


def _decode(content: bytes, *args: Any, **kwargs: Any) -> Any:
    require_within_limits(io.BytesIO(content), "an image")
    return mmcv.imfrombytes(content, *args, **kwargs)
