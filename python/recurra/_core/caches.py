"""The caches of launch plans: whatever is worked out once for a call's signature."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# Entries in each cache. Training on batches of varying length meets a few hundred signatures.
MOST_PLANS = 4096

_clears: list[Callable[[], None]] = []


def planned(function: F) -> F:
    """Caches a function of hashable arguments, until `forget_plans`."""
    cached = lru_cache(maxsize=MOST_PLANS)(function)
    _clears.append(cached.cache_clear)
    return cast(F, cached)


def new_table() -> dict[Any, Any]:
    """A dictionary that `forget_plans` empties."""
    table: dict[Any, Any] = {}
    _clears.append(table.clear)
    return table


def forget_plans() -> None:
    """For when something changes that no signature holds, such as a default tile."""
    for clear in _clears:
        clear()


def remember(table: dict[Any, Any], key: Any, plan: Any) -> None:
    """A full table starts again: a plan is cheap to make, and a lookup must stay a plain one."""
    if len(table) >= MOST_PLANS:
        table.clear()
    table[key] = plan
