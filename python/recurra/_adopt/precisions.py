"""Choosing the precision of each matrix of a frozen model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from recurra._adopt.operands import second_moments
from recurra._adopt.sample import Sample
from recurra._core import rounding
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
    reached |= {id(module) for module in modules if module._frozen_was_read()}
    if modules and reached.isdisjoint(map(id, modules)):
        message = "recurra.freeze: sample reaches no frozen module, so tolerance is not checked."
        warnings.warn(message, UserWarning, stacklevel=3)
    by_default([module for module in modules if id(module) not in reached], precision)
    choices = [c for module in modules if id(module) in reached for c in module._frozen_choices()]
    fits = _fits(choices, sample) if precision == "int8" else {}
    wider = _choose(choices, precision, sample, tolerance)
    # Only now, because the sample would flatter a rounding that was fitted to it.
    if fitted := [choice for choice in fits if choice not in wider]:
        before = sample.error()
        for choice in fitted:
            fits[choice]()
        if not sample.error() <= before:
            _set(fitted, precision)


def _fits(choices: Sequence[Choice], sample: Sample) -> dict[Choice, Callable[[], None]]:
    """What rounds each matrix to int8 so as to suit its operands."""

    def fit(choice: Any, weight: Tensor, moments: Tensor, count: int) -> None:
        choice.put(*rounding.compensated(weight, moments, count))

    weights = {choice: choice.read() for choice in choices if choice.read}
    weights = {c: w for c, w in weights.items() if w.shape[1] <= rounding.MOST_COMPENSATED_DEPTH}
    found = second_moments([*weights.values()], sample.error) if weights else []
    return {
        choice: partial(fit, choice, weight, moments, count)
        for (choice, weight), (moments, count) in zip(weights.items(), found, strict=True)
        if count and moments.any()
    }


def _choose(
    choices: Sequence[Choice], precision: str, sample: Sample, tolerance: float
) -> list[Choice]:
    """Gives those that stay wider."""
    _set(choices, precision)
    if sample.error() <= tolerance:
        return []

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
        return widened

    # Errors may cancel, and a step to int16 is often enough.
    wider = list(widened)
    for narrow in list(PRECISIONS)[list(PRECISIONS).index(precision) : 0 : -1]:
        for choice in widened[::-1]:
            if _error_with(choice, narrow, sample) <= tolerance:
                choice.set(narrow)
                widened.remove(choice)
        if narrow == precision:
            wider = list(widened)
    return wider


def _set(choices: Sequence[Choice], precision: str) -> None:
    for choice in choices:
        choice.set(precision)


def _error_with(choice: Choice, precision: str, sample: Sample) -> float:
    """For a matrix that is float32, and is so again afterwards."""
    choice.set(precision)
    error = sample.error()
    choice.set("float32")
    return error
