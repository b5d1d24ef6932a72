"""What a traced step has done besides computing its results: finding it, and undoing it."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from copy import copy
from functools import partial
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch.nn import Module

from recurra._cell.guards import Reach, Snapshot, TooMany, fields_of, globals_of

Items = dict[Any, Any]


class _Place(NamedTuple):
    name: str
    read: Callable[[], Items]
    write: Callable[[Items, Items], None]  # from the new items to the old


def _items(container: Any) -> Items:
    if isinstance(container, np.ndarray):
        return {0: container.tobytes()}
    return dict(container.items() if isinstance(container, Mapping) else enumerate(container))


def _refill(container: Any, new: Items, old: Items) -> None:
    if isinstance(container, np.ndarray):
        container[...] = np.frombuffer(old[0], container.dtype).reshape(container.shape)
        return
    container.clear()
    if isinstance(container, Mapping):
        container.update(old)  # type: ignore[attr-defined]
    else:
        (container.extend if isinstance(container, MutableSequence) else container.update)(
            old.values()
        )


def _differences(new: Items, old: Items) -> list[Any]:
    def mark(items: Items, key: Any) -> Any:
        value = items.get(key, items)
        return repr(value) if isinstance(value, Number | str | bytes) else id(value)

    return [key for key in new | old if mark(new, key) != mark(old, key)]


def _assign(assign: Any, delete: Any, new: Items, old: Items) -> None:
    for key in _differences(new, old):
        assign(key, old[key]) if key in old else delete(key)


class _Inventory(Snapshot):
    """It follows every function that the cell's code names, for it is made before any has run."""

    def __init__(
        self, cell: Module, reach: Reach, places: dict[Any, _Place], caches: list[Any]
    ) -> None:
        self.places, self.caches = places, caches
        super().__init__(cell, reach)

    def on_container(self, items: Any, name: str) -> None:
        if isinstance(items, MutableMapping | MutableSequence | MutableSet | np.ndarray):
            self.places[id(items)] = _Place(name, partial(_items, items), partial(_refill, items))

    def on_fields(self, holder: Any, name: str) -> None:
        def read() -> Items:
            """An import inside the step may add a module to its package, for good."""
            fields = fields_of(holder).items()
            return {k: v for k, v in fields if not (k.startswith("__") or type(v) is ModuleType)}

        write = partial(_assign, partial(setattr, holder), partial(delattr, holder))
        self.places[id(holder), "fields"] = _Place(name, read, write)

    def on_function(self, function: FunctionType) -> None:
        self.reach.add(function.__code__)
        if function.__code__ in self.reach.codes:
            write = partial(_assign, function.__globals__.__setitem__, function.__globals__.pop)
            self.places[id(function)] = _Place("the global", partial(globals_of, function), write)

    def on_object(self, value: Any) -> None:
        if hasattr(type(value), "cache_clear"):
            self.caches.append(value)


def _randomness() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


class Effects:
    """Make it before the step."""

    def __init__(self, cell: Module, reach: Reach) -> None:
        places: dict[Any, _Place] = {}
        caches: list[Any] = []
        reach, known = copy(reach), None
        with suppress(TooMany):  # code that never runs may lead anywhere
            while known != reach.names:
                known = reach.names
                _Inventory(cell, reach, places, caches)
        self.before = [(place, place.read()) for place in places.values()]
        self.caches = [(cache, cache.cache_info().currsize) for cache in caches]
        self.randomness = _randomness()

    def undo(self) -> str:
        """Gives what the step did, or an empty string."""
        found: str = "draws random numbers from Python or NumPy" * (
            self.randomness != _randomness()
        )
        for place, old in self.before:
            if changed := _differences(new := place.read(), old):
                place.write(new, old)
                named = isinstance(changed[0], str) and changed[0] != "cell_contents"
                joint = " " if place.name == "the global" else "."
                found = found or f"changes {place.name}" + f"{joint}{changed[0]}" * named
        for cache, size in self.caches:  # it may now hold a stand-in
            if cache.cache_info().currsize != size:
                cache.cache_clear()
        return found
