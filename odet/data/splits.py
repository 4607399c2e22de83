"""Annotations as one part of a data set."""

from dataclasses import dataclass, field

from odet.data.annotations import Annotations
from odet.data.names import Role
from odet.data.problems import Problem


@dataclass(eq=False)
class Split:
    name: str
    role: Role | None
    format: str
    where: str
    """The file or folder that it was read from."""
    annotations: Annotations
    problems: list[Problem] = field(default_factory=list)
    """What its reader met."""
