"""A bounded cache in a plain dictionary."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


def remembered(cache: dict[Any, T], key: Hashable, make: Callable[[], T], most: int = 32) -> T:
    """`cache[key]`, made if need be. The oldest entries give way."""
    found = cache.get(key)
    if found is None:
        found = cache[key] = make()
        for old in list(cache)[:-most]:
            cache.pop(old, None)
    return found
