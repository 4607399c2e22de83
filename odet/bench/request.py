"""What `odet bench` is asked for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Request:
    generated_inputs: bool = False
    steps: int | None = None
    warmup: int | None = None
    out: Path | None = None
