"""The tiles, warps and plan preferences of defaults.json. This module does not import Triton.

    {"any": {"stepwise": {"rows": 16, "warps": 4}}, "sm_90": {"stepwise large tf32": {"warps": 8}}}

An entry is named by a kernel and some traits, and applies to the calls that have them all. Those
under "any" apply first, then those of the card's architecture, and a later one overrides.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recurra._core.autotune import store
from recurra._core.caches import forget_plans

Settings = dict[str, int]
Table = dict[str, dict[str, Settings]]

ANY = "any"
_ATTENTION = "forward|backward|narrow|wide"
# Each kernel's traits, beside those of `precision`.
_TRAITS = {
    "resident": r"width-\d+",
    "cooperative": r"width-\d+",
    "stepwise": "small|large",
    "norm": r"width-\d+",
    **dict.fromkeys(("one-query", "additive", "dot"), _ATTENTION),
}
_PRECISIONS = "16-bit|32-bit|64-bit|tf32|ieee"
_COUNTS = ("stages", "least_gain")  # every other setting is a power of two


def precision(itemsize: int, tf32: bool) -> tuple[str, ...]:
    """The traits of a dtype."""
    return (f"{8 * itemsize}-bit", *["tf32" if tf32 else "ieee"] * (itemsize == 4))


def _check_entry(place: str, name: str, settings: Any, base: dict[str, Settings]) -> None:
    kernel, *traits = name.split(" ")
    if kernel not in _TRAITS:
        raise ValueError(f"{place} must start with one of {', '.join(_TRAITS)}")
    for trait in traits:
        if not re.fullmatch(f"{_TRAITS[kernel]}|{_PRECISIONS}", trait):
            raise ValueError(f"{place}: {kernel} has no trait {trait!r}")
    for setting, value in settings.items():
        if setting not in base[kernel]:
            raise ValueError(f"{place}: {kernel} has no setting {setting!r}")
        if type(value) is not int or value < 1:
            raise ValueError(f"{place}: {setting} must be a positive integer; got {value!r}")
        if setting not in _COUNTS and value.bit_count() != 1:
            raise ValueError(f"{place}: {setting} must be a power of two; got {value}")


def _checked(table: Table) -> Table:
    if missing := [kernel for kernel in _TRAITS if kernel not in table.get(ANY, ())]:
        raise ValueError(f'defaults: "{ANY}" needs an entry for {", ".join(missing)}')
    for architecture, entries in table.items():
        if not re.fullmatch(rf"{ANY}|sm_\d+", architecture):
            raise ValueError(f'defaults: {architecture!r} is neither "{ANY}" nor like "sm_90"')
        for name, settings in entries.items():
            _check_entry(f"defaults: {name!r} of {architecture}", name, settings, table[ANY])
    return table


def read(path: Path) -> Table:
    return _checked(json.loads(path.read_text()))


def as_text(table: Table) -> str:
    """JSON with a line for each entry."""
    sections = []
    for architecture, entries in table.items():
        lines = ",\n".join(f'  "{name}": {json.dumps(own)}' for name, own in entries.items())
        sections.append(f' "{architecture}": {{\n{lines}\n }}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


def updated(table: Table, architecture: str, name: str, settings: Settings) -> Table:
    """A copy in which that entry has these settings too, and overrides all others."""
    entries = dict(table.get(architecture, {}))
    entries[name] = entries.pop(name, {}) | settings
    return _checked(table | {architecture: entries})


def _digest(table: Table) -> str:
    return hashlib.sha256(as_text(table).encode()).hexdigest()[:16]


# The table in force, and what stands for it in the keys of measurements.
current = read(Path(__file__).parents[1] / "defaults.json")
store.defaults_digest = _digest(current)


def _install(table: Table) -> None:
    global current
    current, store.defaults_digest = table, _digest(table)
    forget_plans()


@contextmanager
def using(table: Table) -> Iterator[None]:
    """Puts other defaults in force for the whole process."""
    previous = current
    _install(_checked(table))
    try:
        yield
    finally:
        _install(previous)


def of(architecture: str, kernel: str, *traits: str) -> Settings:
    words = {kernel, *traits}
    found: Settings = {}
    for section in (ANY, architecture):
        for name, settings in current.get(section, {}).items():
            if words.issuperset(name.split(" ")):
                found |= settings
    return found
