"""Divides a whole number in proportion."""

from collections.abc import Sequence


def fair_parts(amount: int, weights: Sequence[int], carried: Sequence[int]) -> list[int]:
    """Parts that add up to `amount`, and bring what each already carries as near to its share as they can."""
    sharing = list(range(len(weights)))
    while True:
        total, weight = amount + sum(carried[at] for at in sharing), sum(weights[at] for at in sharing)
        # One that is already above its share takes no more, and the rest is divided without it.
        within = [at for at in sharing if carried[at] * weight <= total * weights[at]]
        if within == sharing:
            break
        sharing = within
    parts, remainders = [0] * len(weights), {}
    for at in sharing:
        share, remainders[at] = divmod(total * weights[at], weight)
        parts[at] = share - carried[at]
    for at in sorted(sharing, key=lambda at: -remainders[at])[: amount - sum(parts)]:
        parts[at] += 1
    return parts
