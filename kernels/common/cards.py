"""What a launch plan knows of a card, and the sizes that share a plan."""

from __future__ import annotations

from typing import NamedTuple

from . import defaults


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # that one program can have
    concurrent: bool = True  # whether its programs run at the same time
    architecture: str = defaults.ANY


def typical_card(capability: int) -> Card:
    """An A100, an H100, a B200, an RTX 5090, or else an RTX 3090."""
    known = {80: (108, 163), 90: (132, 227), 100: (148, 227), 120: (170, 99)}
    processors, kibibytes = known.get(capability, (82, 99))
    return Card(processors, kibibytes << 10, architecture=f"sm_{capability}")


def bucket(count: int) -> int:
    """The power of two at or above it."""
    return 1 << max(count - 1, 0).bit_length()
