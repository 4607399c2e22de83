"""The error for an operator that odet does not provide."""

from odet.findings import OdetError


def missing_operator(name: str) -> OdetError:
    return OdetError(
        "The model calls a compiled MMCV operator that odet does not provide.",
        code="missing-operator",
        where=f"operator {name}",
        remedy="Install mmcv-full 1.7, which odet then uses, or choose a layer without it.",
    )
