"""Find the versions of libraries that the project asks for, where a crash may come from another."""

import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet

from odet.diagnostics.tracebacks import frames_of
from odet.diagnostics.user_code import is_user_file, place
from odet.project.layout import project_folders
from odet.project.sources import source_of

_PIN = re.compile(r"(?<![\w-])([A-Za-z][\w-]*) ?== ?(\d+(?:\.\d+)+)")
_DOCUMENT = re.compile(r"(readme|install|requirements).*\.(md|rst|txt)", re.IGNORECASE)
# odet runs old code on its own versions of these.
_STACK = {"torch", "torchvision", "numpy", "mmcv", "mmdet", "mmengine"}


def advice_on_versions(error: BaseException) -> str:
    """About the libraries that the user's files on the way to `error` import. It may be empty."""
    files = {Path(frame.filename) for frame in frames_of(error) if is_user_file(frame.filename)}
    imports = (one for file in files for one in source_of(file).imports(certain=False))
    unseen = {name.partition(".")[0] for _, name, _ in imports} - _STACK
    sentences = []
    for name, version, where in _pins() if unseen else ():
        if name in unseen:
            unseen.remove(name)
            installed = next((one.version for one in metadata.distributions(name=name)), version)
            if not SpecifierSet(f"=={version}").contains(installed, prereleases=True):
                sentences.append(
                    f"This code imports {name}, of which {installed} is installed, but {where} "
                    f"asks for {version}. Try `pip install --no-deps {name}=={version}`. "
                )
    return "".join(sentences)


def _pins() -> Iterator[tuple[str, str, str]]:
    """The name, version and place of each, the nearest first."""
    folders = project_folders()
    # A paper's detection code is often a folder of its repository.
    above = [folder.parent for folder in folders if not (folder / ".git").exists()]
    for folder in dict.fromkeys((*folders, *above)):
        for file in sorted(folder.glob("*.*")):
            if _DOCUMENT.fullmatch(file.name) and file.is_file():
                for number, line in enumerate(file.read_text("utf-8", "replace").splitlines(), 1):
                    for name, version in _PIN.findall(line):
                        yield name, version, place(str(file), number)
