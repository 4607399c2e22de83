"""Pack a project, odet and a job's arguments. The same content always gives the same bytes."""

import gzip
import hashlib
import io
import json
import os
import tarfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from odet.diagnostics.findings import OdetError, some_of
from odet.diagnostics.user_code import BUNDLE
from odet.project.generation import PACKAGES, bundled, generation
from odet.submit import job_entry, selection
from odet.submit.credentials import holds_key, secrets_in_use
from odet.submit.job_entry import LIBRARY, MANIFEST
from odet.submit.selection import CREDENTIALS, Selection
from odet.version import __version__

ENTRY_FILE = "odet_job.py"
_MANIFEST_VERSION = 1
_MIB = 2**20
_LARGEST_PROJECT = 200 * _MIB


class _Member(NamedTuple):
    content: bytes
    executable: bool = False


@dataclass(frozen=True)
class Archive:
    content: bytes
    manifest: dict[str, Any]
    sizes: dict[str, int]
    """The size of every member, by name."""
    project: Selection

    @property
    def name(self) -> str:
        return f"odet_{hashlib.sha256(self.content).hexdigest()[:32]}.tar.gz"


def pack(root: Path, data: Collection[Path], arguments: Sequence[str]) -> Archive:
    """The archive whose entry file runs `odet ARGUMENTS` in a copy of `root`, without `data`."""
    try:
        project = Selection(root, data)
        _refuse_reserved_names(project)
        _refuse_large_project(project)
        members = _read(project)
        for name, folder in _libraries():
            members |= _read(Selection(folder, is_library=True), f"{LIBRARY}/{name}/")
    except OSError as error:
        raise OdetError(
            f"The file cannot be read: {error.strerror}.",
            code="cannot-pack",
            where=str(error.filename),
            remedy="Make it readable, list it in .gitignore, or move it out of the project.",
        ) from None
    manifest = {
        "version": _MANIFEST_VERSION,
        "odet": __version__,
        "commit": selection.commit(root) if project.in_repository else None,
        "dirty": project.in_repository and selection.is_dirty(root, project.files.values()),
        "arguments": list(arguments),
    }
    members[MANIFEST] = _Member(json.dumps(manifest, indent=2).encode())
    members[ENTRY_FILE] = _Member(Path(job_entry.__file__).read_bytes())
    members = dict(sorted(members.items()))
    sizes = {name: len(member.content) for name, member in members.items()}
    return Archive(_tarball(members), manifest, sizes, project)


def _libraries() -> Iterator[tuple[str, Path]]:
    """The odet that is running, and its copies of the job's generation of the frameworks."""
    yield "odet", Path(__file__).resolve().parents[1]
    for name in PACKAGES[generation()]:
        folder = bundled(name, generation()).parent.resolve()
        yield f"{BUNDLE}/{folder.name}", folder


def _refuse_reserved_names(project: Selection) -> None:
    for name in (ENTRY_FILE, MANIFEST, LIBRARY):
        if any(path.is_relative_to(project.root / name) for path in project.files):
            raise OdetError(
                "The archive needs this name for odet's own files.",
                code="cannot-pack",
                where=name,
                remedy="Rename it, or list it in .gitignore.",
            )


def _refuse_large_project(project: Selection) -> None:
    sizes = {path: file.stat().st_size for path, file in project.files.items()}
    if (total := sum(sizes.values())) > _LARGEST_PROJECT:
        largest = (
            f"{path.relative_to(project.root)} ({sizes[path] / _MIB:.1f} MiB)"
            for path in sorted(sizes, key=sizes.__getitem__, reverse=True)
        )
        raise OdetError(
            f"The files to pack come to {total // _MIB} MiB, and the limit is "
            f"{_LARGEST_PROJECT // _MIB}. The largest: {some_of(largest, 5)}.",
            code="cannot-pack",
            where=str(project.root),
            remedy="Put what is not code on the bucket, and move it under data/ or list it in "
            ".gitignore.",
        )


def _read(selection: Selection, prefix: str = "") -> dict[str, _Member]:
    """Read each file once, so that the bytes searched for keys are the bytes that are sent."""
    members, secrets = {}, secrets_in_use()
    for path, file in list(selection.files.items()):
        content = file.read_bytes()
        if holds_key(content, secrets):
            selection.leave_out(path, CREDENTIALS)
        else:
            name = prefix + path.relative_to(selection.root).as_posix()
            members[name] = _Member(content, os.access(file, os.X_OK))
    return members


def _tarball(members: dict[str, _Member]) -> bytes:
    """It records no times and no owners, so that it depends on the content alone."""
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=6, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name, member in members.items():
            header = tarfile.TarInfo(name)
            header.size, header.mode = len(member.content), 0o755 if member.executable else 0o644
            tar.addfile(header, io.BytesIO(member.content))
    return buffer.getvalue()
