"""Choosing the precision of each matrix of a frozen model."""

from __future__ import annotations

from collections.abc import Sequence

from recurra._adopt.sample import Sample
from recurra._core.packing import PRECISIONS
from recurra._core.routing import observe
from recurra.nn._frozen.base import Choice, Frozen


def by_default(modules: Sequence[Frozen], precision: str) -> None:
    """Raw features may span orders of magnitude, which one scale for a row cannot cover."""
    for module in modules:
        for choice in module._frozen_choices():
            choice.set("float32" if choice.takes_input else precision)


def by_sample(modules: Sequence[Frozen], precision: str, sample: Sample, tolerance: float) -> None:
    """The sample says nothing of a module that it does not reach."""
    reached: set[int] = set()
    with observe(lambda owner, _: reached.add(id(owner))):
        sample.error()
    by_default([module for module in modules if id(module) not in reached], precision)
    choices = [c for module in modules if id(module) in reached for c in module._frozen_choices()]
    _set(choices, precision)
    if sample.error() <= tolerance:
        return

    # Widens the matrices that do most harm by themselves, until the rest are within the tolerance.
    _set(choices, "float32")
    harm = [_error_with(choice, precision, sample) for choice in choices]
    _set(choices, precision)
    widened = []
    for index in sorted(range(len(choices)), key=harm.__getitem__, reverse=True):
        choices[index].set("float32")
        widened.append(choices[index])
        if sample.error() <= tolerance:
            break
    else:
        return

    # Errors may cancel, and a step to int16 is often enough.
    for narrow in list(PRECISIONS)[list(PRECISIONS).index(precision) : 0 : -1]:
        for choice in widened[::-1]:
            if _error_with(choice, narrow, sample) <= tolerance:
                choice.set(narrow)
                widened.remove(choice)


def _set(choices: Sequence[Choice], precision: str) -> None:
    for choice in choices:
        choice.set(precision)


def _error_with(choice: Choice, precision: str, sample: Sample) -> float:
    """For a matrix that is float32, and is so again afterwards."""
    choice.set(precision)
    error = sample.error()
    choice.set("float32")
    return error
