"""Find the weights that the zoo publishes for a config, and download weights into the cache."""

import hashlib
import os
import re
import uuid
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.parse import urlparse
from urllib.request import Request, urlopen

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from odet.config.files import ZOO_PREFIX, locate, short_name
from odet.config.zoo import published_entries
from odet.diagnostics.findings import OdetError, UsageError
from odet.storage.files import written_whole
from odet.storage.mount import full_disk_error, make_writable_folder
from odet.version import __version__

_HASH_IN_NAME = re.compile(r"-([0-9a-f]{8,})\.pth$")
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


def published_weights(config: str | os.PathLike[str]) -> str:
    """The URL that the zoo's metafile gives for a config, which is named by `mmdet::` or a path."""
    entry = published_entries().get(name := short_name(locate(config)))
    if entry is None or entry.weights is None:
        is_in_zoo = name.startswith(ZOO_PREFIX)
        raise UsageError(
            "The zoo publishes no weights for this config."
            if is_in_zoo
            else "A config alone has no trained weights, unless it is one of the zoo's.",
            where=name,
            remedy="Name a run folder or a checkpoint. `odet configs` lists the zoo's models.",
        )
    return entry.weights


def cache_file(url: str, folder: Path | None = None) -> Path:
    """Where a URL's file is kept. By default that is torch's hub cache, as it is for MMCV."""
    import torch

    return (folder or Path(torch.hub.get_dir(), "checkpoints")) / Path(urlparse(url).path).name


def download(url: str, folder: Path | None = None) -> Path:
    """The URL's file in the cache. If it is not there, it is fetched whole or not at all.

    torch's own function would keep a download that broke off, and wait for ever on a silent host.
    """
    if (file := cache_file(url, folder)).is_file():
        return file
    make_writable_folder(file.parent)
    with written_whole(file, writer=uuid.uuid4().hex) as partial, partial.open("wb") as stream:
        try:
            fault = _hash_mismatch(url, _fetch(url, stream))
        except (OSError, HTTPException) as error:
            if full_disk_error(error):
                raise
            fault = str(getattr(error, "reason", error))
        if fault:
            raise OdetError(
                f"The weights could not be downloaded ({fault}).",
                code="download-failed",
                where=url,
                remedy=f"Check the network and try again, or fetch the file elsewhere and save it "
                f"as {file}.",
            )
    return file


def _fetch(url: str, stream: IO[bytes]) -> str:
    """Copy the URL's content into the stream, and return its SHA-256."""
    console, digest = Console(stderr=True, markup=False, highlight=False), hashlib.sha256()
    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    request = Request(url, headers={"User-Agent": f"odet/{__version__}"})
    console.print(f"Downloading {url}", soft_wrap=True)
    with (
        urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
        Progress(*columns, console=console, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("", total=(size := response.length))
        while chunk := response.read(_CHUNK_BYTES):
            stream.write(chunk)
            digest.update(chunk)
            bar.advance(task, len(chunk))
    if size is not None and stream.tell() < size:
        raise ConnectionError(f"the connection closed after {stream.tell():,} of {size:,} bytes")
    return digest.hexdigest()


def _hash_mismatch(url: str, digest: str) -> str | None:
    """Only the zoo's names are known to end in a hash. In another, those digits may be a date."""
    named = _HASH_IN_NAME.search(url)
    if named is None or digest.startswith(named[1]):
        return None
    if all(entry.weights != url for entry in published_entries().values()):
        return None
    return f"its SHA-256 begins with {digest[: len(named[1])]}, but its name says {named[1]}"
