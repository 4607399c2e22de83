"""The one in-memory form of labelled pictures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instance:
    """One labelled object. Coordinates are pixels from the picture's top left corner."""

    class_name: str
    box: tuple[float, float, float, float]
    """Left, top, right, bottom."""
    outline: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Picture:
    file_name: str
    width: int
    height: int
    instances: tuple[Instance, ...]


@dataclass(frozen=True)
class Annotations:
    classes: tuple[str, ...]
    pictures: tuple[Picture, ...]
