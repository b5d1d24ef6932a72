"""Choosing a kernel by measuring on the user's card.

picking.py     the fastest right candidate for a call, or the fixed rule
measuring.py   checks and times the candidates of a shape class
notice.py      says once that it is tuning
store.py       keeps what was measured, in memory and on disk
the others     each family's shape classes, candidates and samples
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any


@cache
def trials(family: str) -> Any:
    """A family's module. It runs that family's ops, which therefore cannot import it."""
    return importlib.import_module(f"{__name__}.{family}")
