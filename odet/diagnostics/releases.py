"""Tell which files and functions of an `mmdet` package differ from MMDetection's releases.

`releases.txt` has a digest of every file and function of each published 2.x and 3.x release.
Code that is in any of them counts as stock, because many forks began between two releases.
`python -m odet.diagnostics.releases FOLDER...` prints that table for unpacked releases.
"""

import ast
import base64
import hashlib
import sys
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType

from odet.diagnostics.packages import package_folder

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def enclosing_package(file: Path, name: str) -> Path | None:
    """The copy of `mmdet` or `mmcv` that a file is part of."""
    folders = (folder for folder in file.parents if folder.name == name)
    return next((folder for folder in folders if (folder / "version.py").is_file()), None)


def changed_files(package: Path) -> list[Path]:
    return [file for file in _python_files(package) if is_changed_file(file, package)]


def is_stock_installed() -> bool:
    """Whether `import mmdet` gives one of its releases, with no file changed."""
    folder = package_folder("mmdet")
    return folder is not None and not changed_files(folder)


def is_changed_file(file: Path, package: Path) -> bool:
    return _is_changed_file(file, package, file.stat().st_mtime_ns)


@cache
def _is_changed_file(file: Path, package: Path, modified: int) -> bool:
    return _file_digest(file, package) not in _released()


def is_changed_function(code: CodeType) -> bool:
    """Whether a function of a changed file is new, differs, or calls one of that file that does."""
    file = Path(code.co_filename)
    return any(code.co_firstlineno in lines for lines in _changed(file, file.stat().st_mtime_ns))


@dataclass(frozen=True)
class _Definition:
    name: str
    """With its class, as in `Resize.__call__`."""
    node: _Function

    @property
    def digest(self) -> str:
        return _digest(f"{self.name} {' '.join(_words(self.node))}".encode())

    @property
    def lines(self) -> range:
        first = min(part.lineno for part in (self.node, *self.node.decorator_list))
        return range(first, (self.node.end_lineno or first) + 1)

    def mentions(self, names: set[str]) -> bool:
        return any(isinstance(one, ast.Name) and one.id in names for one in ast.walk(self.node))


@cache
def _changed(file: Path, modified: int) -> list[range]:
    definitions = list(_definitions(_parsed(file)))
    changed = {one.name for one in definitions if one.digest not in _released()}
    return [one.lines for one in definitions if one.name in changed or one.mentions(changed)]


def _parsed(file: Path) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Old code has invalid escape sequences.
        return ast.parse(file.read_bytes())


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[_Definition]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield _Definition(prefix + child.name, child)
        elif isinstance(child, ast.ClassDef):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _definitions(child, prefix)


def _words(node: object) -> Iterator[str]:
    """The code without its layout, comments and docstrings. `ast.dump` varies with Python."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for name, value in ast.iter_fields(node):
            if value is not None and value != []:
                yield name
                yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            yield from _words(item)
    else:
        yield ascii(node)


def _python_files(package: Path) -> list[Path]:
    # `.mim` has the zoo and the scripts, which are not imported.
    tops = [top for top in package.iterdir() if not top.name.startswith(".")]
    below = (file for top in tops if top.is_dir() for file in top.rglob("*.py"))
    return sorted(file for file in (*tops, *below) if file.suffix == ".py" and file.is_file())


def _file_digest(file: Path, package: Path) -> str:
    name = file.relative_to(package).as_posix().encode()
    return _digest(name + file.read_bytes().replace(b"\r\n", b"\n"))


def _digest(content: bytes) -> str:
    return base64.b64encode(hashlib.sha256(content).digest()[:6]).decode()


@cache
def _released() -> frozenset[str]:
    return frozenset(Path(__file__).with_suffix(".txt").read_text().split())


def table_of(packages: list[Path]) -> str:
    digests = set()
    for package in packages:
        for file in _python_files(package):
            if (digest := _file_digest(file, package)) not in digests:
                digests |= {digest, *(one.digest for one in _definitions(_parsed(file)))}
    return textwrap.fill(" ".join(sorted(digests)), 100)


if __name__ == "__main__":
    print(table_of([Path(folder, "mmdet") for folder in sys.argv[1:]]))
