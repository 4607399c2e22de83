"""What the other ranks hold that rank 0 does not, such as their own BN statistics."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from mmcv.runner import Hook
from torch import nn

from odet.cluster.ranks import from_main, is_main, to_main
from odet.engine.checkpoints import portable
from odet.engine.state import stateful_hooks

RankState = dict[str, dict[str, Any]]
"""`buffers`, `attributes` and `hooks`, each by name."""


def gather_differences(
    model: nn.Module, attributes: dict[str, Any], hooks: Sequence[Hook]
) -> list[RankState]:
    """On rank 0, each rank's state where it differs from rank 0's. All ranks must call it."""
    saved = model.state_dict().keys()
    own: RankState = {
        "buffers": {name: value for name, value in model.named_buffers() if name in saved},
        "attributes": attributes,
        "hooks": dict(_hook_states(hooks)),
    }
    own = portable(own, "the state of a rank")
    # Compared by digest, since most of it is the same everywhere, and an EMA is large.
    digests = {(kind, name): _digest(v) for kind, part in own.items() for name, v in part.items()}
    mains = from_main(lambda: digests)
    return to_main(
        {
            kind: {n: v for n, v in part.items() if digests[kind, n] != mains.get((kind, n))}
            for kind, part in own.items()
        }
    )


def _hook_states(hooks: Sequence[Hook]) -> Iterator[tuple[str, Any]]:
    for name, hook in stateful_hooks(hooks):
        # A hook that works on rank 0 alone may never have made its state elsewhere.
        with suppress(*(() if is_main() else (AttributeError,))):
            yield name, hook.state_dict()


def _digest(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        content = value.to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, dict):
        content = _digest(list(value.items()))
    elif isinstance(value, list | tuple):
        content = b"".join(map(_digest, value))
    else:
        content = repr(value).encode()
    return hashlib.blake2b(content, digest_size=16).digest()
