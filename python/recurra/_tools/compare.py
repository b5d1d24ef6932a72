"""Time and error of a user's model on stock torch, converted, and frozen in each precision."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from recurra._adopt import switch
from recurra._adopt.convert import check_model, convert, revert
from recurra._adopt.freeze import freeze
from recurra._adopt.sample import Sample, relative_error, trial_outputs
from recurra._adopt.untouched import detached_copy, untouched
from recurra._core.packing import PRECISIONS
from recurra._core.table import format_table
from recurra._tools.timing import finished, median_times
from recurra.nn._frozen.base import Frozen

_SECONDS = 3.0
_HEADER = ("variant", "ms", "speed-up", "error", "note")


class _WithKeywords(Module):
    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.model(*inputs, **keywords)


def compare(model: Module, /, *inputs: Any, **keyword_inputs: Any) -> None:
    """Prints the time and the error of `model(*inputs)` on stock torch, after `convert`, and after
    `freeze` in each precision, with the inputs as its sample.

    It times inference, on copies in evaluation mode, for a few seconds. `model` is untouched.
    """
    check_model(model)
    if any(isinstance(module, Frozen) for module in model.modules()):
        raise ValueError("model is frozen already; give compare the original")
    arguments: tuple[Any, ...] = (inputs, keyword_inputs) if keyword_inputs else inputs
    with switch.paused(), untouched(model), torch.inference_mode(False), torch.no_grad():
        own = detached_copy(_WithKeywords(model) if keyword_inputs else model).eval()
        Sample(own, arguments, "inputs")
        variants, notes = _variants(own, arguments)
        outputs = {name: trial_outputs(variant, arguments) for name, variant in variants.items()}
        tensors = (*own.parameters(), *own.buffers())
        device = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
        calls = {
            name: finished(partial(variant, *detached_copy(arguments)), device)
            for name, variant in variants.items()
        }
        times = median_times(calls, _SECONDS, device.type == "cpu")

    first, rows = next(iter(variants)), []
    for name, note in notes.items():
        figures = ["", "", ""]
        if name in variants:
            error = relative_error(outputs[name], outputs[first])
            figures[:2] = f"{1e3 * times[name]:.4g}", f"{times[first] / times[name]:.2f}x"
            figures[2] = "" if name == first else f"{error:.1e}"
        rows.append([name, *figures, note])
    print(format_table(_HEADER, rows, right=(1, 2, 3)))


def _variants(
    model: Module, arguments: tuple[Any, ...]
) -> tuple[dict[str, Module], dict[str, str]]:
    """Those that run; and for all, what limits them or why they do not."""
    makers: dict[str, Callable[[], Module]] = {
        "torch": lambda: revert(detached_copy(model)),
        "converted": lambda: convert(detached_copy(model)),
    }
    for precision in PRECISIONS:
        makers[f"frozen {precision}"] = partial(_frozen, model, precision, arguments)
    variants, notes = {}, {}
    for name, make in makers.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "recurra")
            try:
                variant = make()
                trial_outputs(variant, arguments)
            except Exception as error:  # the model is the user's own code
                notes[name] = "not run: " + (str(error) or repr(error)).partition("\n")[0]
                continue
        told = [str(own.message) for own in caught if str(own.message).startswith("recurra")]
        variants[name], notes[name] = variant, " ".join([*told[:1], *_mixture(variant, name)])
    return variants, notes


def _frozen(model: Module, precision: str, arguments: tuple[Any, ...]) -> Module:
    """Converted too, for attention's sake."""
    frozen = freeze(model, precision, arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return convert(frozen)


def _mixture(model: Module, name: str) -> list[str]:
    """Says so if some matrices are wider than the variant's name."""
    modules = (module for module in model.modules() if isinstance(module, Frozen))
    counts = Counter(m.precision for own in modules for m in own._frozen_contents().values())
    if all(name.endswith(precision) for precision in counts):
        return []
    return ["matrices: " + ", ".join(f"{counts[p]} {p}" for p in PRECISIONS if p in counts)]
