"""Names as people type them: of classes, files and splits."""

import re
import unicodedata
from typing import Literal

Role = Literal["train", "val", "test"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def tidy(name: object) -> str:
    """Without what nobody can see: outer spaces, and which of two ways an accent is stored."""
    return unicodedata.normalize("NFC", str(name)).strip()


def fold(name: str) -> str:
    """As Windows and macOS compare file names."""
    return tidy(name).casefold()


def words(text: str) -> list[str]:
    """The words and numbers in a path, with one spelling for each split."""
    return [_ROLES.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", fold(text))]


def role_of(path: str) -> Role | None:
    """The split that a path names last."""
    return next((_ROLES[word] for word in reversed(words(path)) if word in _ROLES), None)


def path_parts(name: str) -> list[str]:
    """The parts of a path that was written on any system."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def stem_key(name: str) -> str:
    """What a picture and its annotation file have in common."""
    last = name.replace("\\", "/").rpartition("/")[2]
    return fold(last.rpartition(".")[0] or last)
