"""Part pictures into splits that each get their share of every class."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from odet.data.annotations import Picture


def balanced_splits(
    units: Sequence[list[Picture]], shares: Mapping[str, float], seed: int
) -> dict[str, list[Picture]]:
    """The pictures of a unit, such as copies of one another, stay together.

    This is iterative stratification (Sechidis et al., 2011) on box counts: the units of the rarest
    class are placed first, each where its classes are furthest below their share.
    """
    contents = [Counter(i.class_name for p in unit for i in p.instances) for unit in units]
    totals: Counter[str] = Counter()
    for content in contents:
        totals.update(content)
    order = list(range(len(units)))
    random.Random(seed).shuffle(order)
    order.sort(key=lambda unit: min((totals[name] for name in contents[unit]), default=2**62))

    room = _quotas(len(units), shares)
    held: dict[str, Counter[str]] = defaultdict(Counter)
    seen: Counter[str] = Counter()

    def need(split: str, content: Counter[str]) -> float:
        """How far the split is behind, in boxes of these classes and in pictures."""
        boxes = sum(
            count * (shares[split] * seen[name] - held[split][name]) / totals[name]
            for name, count in content.items()
        )
        return boxes + (room[split] - shares[split] * (sum(room.values()) - 1)) / len(units)

    chosen = {}
    for unit in order:
        seen.update(contents[unit])
        needs = {split: need(split, contents[unit]) for split in shares if room[split]}
        chosen[unit] = split = max(needs, key=needs.__getitem__)
        room[split] -= 1
        held[split].update(contents[unit])
    return {
        split: [picture for n, unit in enumerate(units) if chosen[n] == split for picture in unit]
        for split in shares
    }


def _quotas(count: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Whole numbers that add up to `count`, with one for each split while there are enough."""
    quotas = dict.fromkeys(shares, 1 if count >= len(shares) else 0)
    for _ in range(count - sum(quotas.values())):
        quotas[max(shares, key=lambda name: shares[name] * count - quotas[name])] += 1
    return quotas
