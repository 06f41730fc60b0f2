"""Grouping the items of a batch by a key."""

from collections.abc import Hashable, Iterable


def group_indices[Item: Hashable](keys: Iterable[Item | None]) -> dict[Item, list[int]]:
    """Return the indices at which each key other than None occurs. ["a", None, "a"] gives {"a": [0, 2]}."""
    groups: dict[Item, list[int]] = {}
    previous_key: Item | None = None
    indices: list[int] = []
    for index, key in enumerate(keys):
        if key is None:
            continue
        if key is not previous_key:  # adjacent keys are usually identical, and hashing a dataclass is slow
            previous_key, indices = key, groups.setdefault(key, [])
        indices.append(index)
    return groups
