"""The colours of classes and of runs, which the pages and the drawn images share."""

from collections.abc import Iterable
from hashlib import blake2b

# Twelve hues, each in a strong and in a pale shade. Black text can be read on all of them.
_STRONG = (
    *("#3b8eff", "#ff8a1f", "#2ec24e", "#f556d8", "#e8cc00", "#19cfe0"),
    *("#a974ff", "#ff5c5c", "#a3d916", "#00b394", "#c08a55", "#8494b0"),
)
_PALE = (
    *("#8fbfff", "#ffbb7d", "#8be39e", "#faa5ea", "#efe06e", "#8fe6ee"),
    *("#cdb0ff", "#ffa3a3", "#c9e87c", "#74d6c3", "#dcba97", "#b8c2d4"),
)


def class_colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each of a dataset's classes, as `#rrggbb`.

    It follows from the name, so the order of the labels and the number of boxes do not matter.
    While there are enough hues, a class whose hue is taken gets the next free one.
    """
    digests = {name: _digest(name) for name in sorted(set(names))}
    if len(digests) > len(_STRONG):
        shades = _STRONG + _PALE
        return {name: shades[digest % len(shades)] for name, digest in digests.items()}
    colours: dict[str, str] = {}
    for name, digest in digests.items():
        choices = (_STRONG[(digest + step) % len(_STRONG)] for step in range(len(_STRONG)))
        colours[name] = next(colour for colour in choices if colour not in colours.values())
    return colours


def run_colour(number: int) -> str:
    return (_STRONG + _PALE)[number % (len(_STRONG) + len(_PALE))]


def _digest(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=4).digest())
