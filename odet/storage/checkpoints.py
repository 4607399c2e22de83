"""The checkpoint file: stock MMDetection's, with odet's state under `meta['odet']`."""

import io
import os
import pickle
import re
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from odet.diagnostics.findings import OdetError, some_of
from odet.diagnostics.tracebacks import logger
from odet.framework import framework
from odet.storage.files import require_known_version, written_whole
from odet.virtual_gpu.device import on_host

FORMAT_VERSION = 1
CONVERTED = "converted_from_transformers"
"""In the `meta` of weights that were read from another library's file."""


@dataclass(frozen=True)
class Progress:
    """How much of a run is done."""

    iter: int
    epoch: int
    step_in_epoch: int | None
    """None between epochs, and in an iteration-based run."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    content: dict[str, Any]

    @classmethod
    def read(cls, name: str | Path) -> "Checkpoint":
        """Open a path or an address that the framework knows. A file's tensors load when used."""
        name = str(name)
        # Keep the name that `latest.pth` points to, since the link changes with the next save.
        if Path(name).name == "latest.pth" and Path(name).is_symlink():
            name = str(Path(name).parent / Path(name).readlink())
        return cls.of(name, framework().load_checkpoint(name))

    @classmethod
    def of(cls, name: str, content: object) -> "Checkpoint":
        if not isinstance(content, dict):
            raise OdetError(
                f"The file holds a {type(content).__name__}, not a dictionary of weights.",
                code="damaged-checkpoint",
                where=name,
                remedy="Give a checkpoint, or a saved state_dict.",
            )
        return cls(name, content)

    @classmethod
    def outline(cls, file: Path) -> "Checkpoint | None":
        """Read all but a file's tensors, which is quick. Returns None if that is not possible."""
        try:
            with zipfile.ZipFile(file) as archive:
                (record,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                content = _OutlineReader(io.BytesIO(archive.read(record))).load()
        except OSError:
            raise
        except Exception as error:  # A damaged pickle can raise anything. `read` will explain it.
            logger.debug("The outline of %s cannot be read: %r", file, error)
            return None
        return cls(str(file), content) if isinstance(content, dict) else None

    @property
    def meta(self) -> dict[str, Any]:
        return self.content.get("meta", {})

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return self.content.get("state_dict", self.content)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each label, if the file says."""
        names = self.meta.get("CLASSES")
        if names is None:
            about = self.meta.get("dataset_meta") or {}
            names = about.get("classes", about.get("CLASSES"))
        return tuple(map(str, names)) if isinstance(names, list | tuple | np.ndarray) else ()

    @property
    def is_converted(self) -> bool:
        return CONVERTED in self.meta

    @property
    def config_text(self) -> str:
        """The config that is stored in it, if any. It must be parsed, and never run."""
        return str(self.meta.get("config") or self.meta.get("cfg") or "")

    @property
    def state(self) -> dict[str, Any]:
        """odet's part, which a stock checkpoint lacks."""
        state = self.meta.get("odet", {})
        require_known_version(state, FORMAT_VERSION, self.name)
        return state

    @property
    def progress(self) -> Progress:
        if self.state:
            return Progress(**self.state["progress"])
        if not {"iter", "epoch"} <= self.meta.keys():
            raise OdetError(
                "The file holds weights, but not the epoch and step at which to resume.",
                code="cannot-resume",
                where=self.name,
                remedy="To start from these weights, name the file in load_from.",
            )
        # A stock iter_N.pth is written before step N is counted.
        uncounted = re.search(rf"iter_{self.meta['iter'] + 1}\.", self.name) is not None
        return Progress(self.meta["iter"] + uncounted, self.meta["epoch"], None)

    @property
    def place(self) -> float:
        """How far the run had come, for ordering its checkpoints.

        In epochs if it has any, since a change of batch size renumbers the steps.
        """
        progress = self.progress
        if progress.step_in_epoch is not None:  # Even the last step comes before the epoch's end.
            return progress.epoch + progress.step_in_epoch / (self.state["steps_per_epoch"] + 1)
        by_epoch = progress.epoch > 0 if self.state else "iter_" not in Path(self.name).name
        return progress.epoch if by_epoch else progress.iter


class _Omitted(dict[Any, Any]):
    """Stands for each tensor and object in an outline."""

    def __init__(self, *_: Any) -> None:
        pass


class _OutlineReader(pickle.Unpickler):
    """It looks up no class and no function, so the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        return _Omitted

    def persistent_load(self, storage: Any) -> None:
        return None


_intact: set[tuple[int, ...]] = set()
"""The files that this process has verified or written, as `_identity` gives them."""


def _identity(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def require_intact(file: Path) -> None:
    """Compare all of a file with the checksums in it, which torch never does."""
    if _identity(file) in _intact or not zipfile.is_zipfile(file):  # The old format has none.
        return
    try:
        with zipfile.ZipFile(file) as archive:
            # torch can be told to save without them.
            has_checksums = any(record.CRC for record in archive.infolist())
            damage = archive.testzip() if has_checksums else None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        damage = str(error)
    if damage is not None:
        raise OdetError(
            f"The file's content does not match its checksums ({damage}).",
            code="damaged-checkpoint",
            where=str(file),
            remedy="Copy the file again, or use another checkpoint.",
        )
    _intact.add(_identity(file))


def write_checkpoint(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path) as partial, partial.open("wb") as file:
        torch.save(content, file)
    _intact.add(_identity(path))


def portable(value: Any, key: str) -> Any:
    """`value` as CPU tensors and plain Python values, which any torch and NumPy load safely."""
    if isinstance(value, torch.Tensor):
        return on_host(value.detach())
    if isinstance(value, np.generic | np.ndarray):
        return portable(value.tolist(), key)
    if isinstance(value, Mapping):
        return {portable(k, key): portable(item, f"{key}.{k}") for k, item in value.items()}
    if isinstance(value, list | tuple | set | range):
        items = (portable(item, key) for item in value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    if isinstance(value, str | os.PathLike):
        return str(value)
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    raise OdetError(
        f"A checkpoint cannot hold a {type(value).__name__}.",
        code="unsavable-state",
        where=key,
        remedy="Store tensors, numbers, strings, lists and dictionaries only.",
    )


def load_all_weights(model: nn.Module, saved: Checkpoint) -> None:
    """Load a checkpoint, and raise unless it has every parameter of the model."""
    if unfilled := load_weights(model, saved.weights):
        raise OdetError(
            f"The checkpoint has no weights of the right name and shape for {some_of(unfilled)}.",
            code="checkpoint-mismatch",
            where=saved.name,
            remedy="Use the config that trained it, which is saved in its run folder. "
            "To start another model from these weights, name the file in load_from.",
        )


def load_weights(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> list[str]:
    """Load the weights whose shapes fit, and return the names of the other parameters."""
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    fitting: Any = OrderedDict()
    fitting._metadata = getattr(weights, "_metadata", None)
    for stored_name, value in weights.items():
        name = stored_name.removeprefix("module.")
        if name not in shapes or shapes[name] == value.shape:
            fitting[name] = value
    missing = set(model.load_state_dict(fitting, strict=False).missing_keys)
    return [name for name, _ in model.named_parameters() if name in missing]
