"""Find the weights that the zoo publishes for a config, and download from a URL or the Hub."""

import hashlib
import os
import re
import uuid
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO, Self
from urllib.parse import urlparse
from urllib.request import Request, urlopen

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from odet.config.files import is_in_zoo, locate, short_name
from odet.config.zoo import published_entries
from odet.diagnostics.findings import OdetError, UsageError
from odet.storage.files import written_whole
from odet.storage.mount import full_disk_error, make_writable_folder
from odet.version import __version__

HUB_PREFIX = "hf://"

_HUB_NAME = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?")
_HASH_IN_NAME = re.compile(r"-([0-9a-f]{8,})\.pth$")
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


def published_weights(config: str | os.PathLike[str]) -> str:
    """The URL that the zoo's metafile gives for a config, which is named by `mmdet::` or a path."""
    entry = published_entries().get(name := short_name(locate(config)))
    if entry is None or entry.weights is None:
        raise UsageError(
            "The zoo publishes no weights for this config."
            if is_in_zoo(name)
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
                f"as {file}. To go without it, set the key that names it to None.",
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


@dataclass(frozen=True)
class HubName:
    """The parts of `hf://OWNER/REPOSITORY[@REVISION][/FILE]`.

    The methods import the Hub's client, which most runs never need and which is slow to load.
    """

    text: str
    repository: str
    revision: str | None
    file: str | None

    @classmethod
    def of(cls, text: str) -> Self:
        if (parts := _HUB_NAME.fullmatch(text.rstrip("/"))) is None:
            raise OdetError(
                "This does not name a Hugging Face repository.",
                code="missing-checkpoint",
                where=text,
                remedy="Write hf://OWNER/REPOSITORY, then optionally @REVISION and /FILE.",
            )
        return cls(text, *parts.groups())

    def beside(self, name: str) -> str:
        """The path of a file in the same folder of the repository as the weights."""
        return str(PurePosixPath(self.file or "").parent / name)

    def cached(self, *files: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(self.repository, f, revision=self.revision) for f in files)
        return next((Path(path) for path in found if isinstance(path, str)), None)

    def fetch(self, *files: str) -> Path | None:
        """The first of these files that the repository has. None if it has none of them."""
        from huggingface_hub import errors, hf_hub_download

        if cached := self.cached(*files):  # The cache comes first: workers often have no network.
            return cached
        for file in files:
            try:
                return Path(hf_hub_download(self.repository, file, revision=self.revision))
            except errors.LocalEntryNotFoundError as error:  # The hub is out of reach.
                raise self._failure(error) from error
            except errors.EntryNotFoundError:
                continue
            except errors.HfHubHTTPError as error:
                raise self._failure(error) from error
        return None

    def _failure(self, error: Exception) -> OdetError:
        reason = str(error).partition("\n")[0]
        return OdetError(
            f"The weights could not be downloaded ({reason}).",
            code="download-failed",
            where=self.text,
            remedy="Check the name and the network, or copy the file here and give its path.",
        )
