"""Read a checkpoint safely from disk, a URL or Hugging Face. Both frameworks load through it."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from odet.diagnostics.findings import OdetError, path_remedy
from odet.storage.checkpoints import require_intact
from odet.storage.downloads import HubName, cache_file, download
from odet.storage.files import can_delete_open_files

_trusted = ContextVar("trusted", default=False)
_downloads = ContextVar("downloads", default=True)
_on_absent: ContextVar[Callable[[str, Exception], None] | None] = ContextVar("absent", default=None)


# Many backbones look at a checkpoint's first key for a prefix, so an empty one must have one.
_NO_WEIGHT = "no_weight"

_HUB_DEFAULT_FILES = ("model.safetensors", "pytorch_model.bin")


class StoredHistory:
    """Stands for MMEngine's `HistoryBuffer`, which stores its own methods as it is saved."""

    _log_history: np.ndarray
    _count_history: np.ndarray


def _no_attribute(owner: Any, name: str) -> None:
    """Takes the place of `getattr`, by which those methods would be looked up."""


_MMENGINE_TYPES: list[Any] = [
    (StoredHistory, "mmengine.logging.history_buffer.HistoryBuffer"),
    (_no_attribute, "builtins.getattr"),
    (OrderedDict, "mmengine.config.config.ConfigDict"),
]


class NotDownloadedError(OSError):
    """The weights are not in the cache, and downloads are off."""


@contextmanager
def loading_policy(*, trust: bool, download: bool = True) -> Iterator[None]:
    """Choose whether checkpoints may hold arbitrary objects, and whether to fetch remote ones."""
    trust_token, download_token = _trusted.set(trust), _downloads.set(download)
    try:
        yield
    finally:
        _trusted.reset(trust_token)
        _downloads.reset(download_token)


@contextmanager
def absent_weights_skipped(on_absent: Callable[[str, Exception], None]) -> Iterator[None]:
    """Give an empty checkpoint for each that is not here, such as one that a constructor loads."""
    token = _on_absent.set(on_absent)
    try:
        yield
    finally:
        _on_absent.reset(token)


def load_unless_absent(load: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
    """Call the framework's loader, and heed `absent_weights_skipped`."""
    try:
        return load(filename, *args, **kwargs)
    except (NotDownloadedError, OdetError) as error:
        is_missing = isinstance(error, OdetError) and error.finding.code == "missing-checkpoint"
        is_absent = isinstance(error, NotDownloadedError) or (is_missing and "://" not in filename)
        if (on_absent := _on_absent.get()) is None or not is_absent:
            raise
        on_absent(filename, error)
        return {"meta": {}, "state_dict": {_NO_WEIGHT: torch.empty(0)}}


def fill_unless_absent(
    fill: Callable[..., Any], module: Any, state_dict: Any, *args: Any, **kwargs: Any
) -> None:
    is_absent = _on_absent.get() is not None and state_dict.keys() <= {_NO_WEIGHT}
    if not is_absent:  # Otherwise it would list every key as missing.
        fill(module, state_dict, *args, **kwargs)


def load_from_local(filename: str | Path, map_location: Any = "cpu", *, lazy: bool = False) -> Any:
    """Read a checkpoint file. With `lazy`, tensors stay on disk until they are used."""
    path = Path(filename).expanduser()
    if not path.is_file():
        raise OdetError(
            "There is no such checkpoint file.",
            code="missing-checkpoint",
            where=str(path),
            remedy=path_remedy(),
        )
    require_intact(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([*_numpy_types(), *_MMENGINE_TYPES]):
            mmap = lazy and can_delete_open_files() and zipfile.is_zipfile(path)
            return torch.load(path, map_location, weights_only=not _trusted.get(), mmap=mmap)
    except Exception as error:
        raise _load_failure(path, error) from error


def _load_failure(path: Path, error: Exception) -> OdetError:
    unsafe = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    if isinstance(error, pickle.UnpicklingError) and unsafe:
        return OdetError(
            f"The checkpoint holds an object of type {unsafe[1] or unsafe[2]}, "
            "and loading it could run code.",
            code="untrusted-checkpoint",
            where=str(path),
            remedy="If you trust where the file came from, pass --trust-checkpoint.",
        )
    reason = str(error).split(". ")[0]
    return OdetError(
        f"The file cannot be read as a checkpoint ({type(error).__name__}: {reason}).",
        code="damaged-checkpoint",
        where=str(path),
        remedy="The file may be incomplete. Copy or download it again, or use another.",
    )


def _numpy_types() -> list[Any]:
    """Numbers and arrays of numbers, under the names that NumPy 1 and NumPy 2 pickle them by."""
    builders: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    codes = np.typecodes["AllInteger"] + np.typecodes["Float"] + "?U"
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in codes},
        *(
            (builder, f"numpy.{core}.multiarray.{builder.__name__}")
            for builder in builders
            for core in ("core", "_core")
        ),
    ]


def load_url(url: str, model_dir: str | None = None, map_location: Any = None, **_: Any) -> Any:
    folder = Path(model_dir) if model_dir else None
    if not (_downloads.get() or cache_file(url, folder).is_file()):
        raise NotDownloadedError(url)
    return load_from_local(download(url, folder), map_location)


def load_from_hub(filename: str, map_location: Any = None) -> Any:
    """Load `hf://OWNER/REPOSITORY[@REVISION][/FILE]`."""
    name = HubName.of(filename)
    files = [name.file] if name.file else _HUB_DEFAULT_FILES
    if not (_downloads.get() or name.cached(*files)):
        raise NotDownloadedError(filename)
    if (path := name.fetch(*files)) is None:
        raise OdetError(
            f"The repository has no {' or '.join(files)}.",
            code="missing-checkpoint",
            where=filename,
            remedy=f"Name the weights' file: hf://{name.repository}/FILE.",
        )
    return load_from_local(path, map_location)
