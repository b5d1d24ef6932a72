"""A frozen `Recurrent`."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from recurra._cell import call
from recurra._cell.frozen import FrozenProducts
from recurra._cell.loop import Request
from recurra._cell.structure import flatten, unflatten
from recurra._compat import disable_dynamo, skip_frames
from recurra._core.autocast import without_autocast
from recurra._core.packing import PRECISIONS, Matrix, check_device
from recurra.nn._frozen.base import Choice, Frozen, without_backward

# In a state dict: the bytes of the JSON text [default precision, {matrix: precision}].
_KEY = "precisions"


class FrozenRecurrent(Frozen):
    _frozen_products: FrozenProducts

    def _frozen_begin(self, precision: str, prefix: str) -> None:
        self._frozen_products = FrozenProducts(precision)

    def _frozen_choices(self) -> list[Choice]:
        """Those that its calls have shown so far."""
        own = self._frozen_products
        return [
            Choice(name, product.takes_input, partial(own.chosen.__setitem__, name))
            for name, (product, _) in own.seen.items()
        ]

    def _frozen_contents(self) -> dict[str, Matrix]:
        return {name: matrix for name, (_, matrix) in self._frozen_products.seen.items()}

    def _frozen_device(self) -> torch.device:
        return next((p.device for p in self.parameters()), torch.device("cpu"))

    def _frozen_move(self, device: torch.device) -> None:
        own = self._frozen_products
        for precision in (own.default, *own.chosen.values()):
            check_device(precision, device)

    def _loop(self, request: Request) -> Any:
        if is_dynamo_compiling():
            return _uncompiled(self, request)
        if not torch.is_grad_enabled():
            with without_autocast(request.inputs[0]):
                return call.run(self, request, self._frozen_products)
        forms = []

        def run() -> Any:
            parts: dict[str, Any] = {}
            forms.append(flatten("result", FrozenRecurrent._loop(self, request), parts))
            return list(parts.values())

        given = (*request.inputs, *request.states.values(), *request.context)
        found = without_backward(self, run, given)
        return unflatten(forms[0], found)

    def extra_repr(self) -> str:
        return ", ".join(
            filter(None, (super().extra_repr(), f"frozen={self._frozen_products.default}"))
        )

    def _frozen_table(self) -> list[Any]:
        return [self._frozen_products.default, dict(self._frozen_products.chosen)]

    def _frozen_as_plain(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"_frozen_products": self._frozen_table()}

    def _frozen_restore(self) -> None:
        if isinstance(table := vars(self)["_frozen_products"], list):
            self._frozen_products = FrozenProducts(*table)

    def _own_state(self) -> dict[str, torch.Tensor]:
        text = json.dumps(self._frozen_table()).encode()
        return {_KEY: torch.tensor(list(text), dtype=torch.uint8, device="cpu")}

    def _own_load(
        self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> None:
        """A checkpoint of an unfrozen module is float32, and loads as that."""
        table = ("float32", dict[str, str]())
        try:
            if (saved := state.pop(prefix + _KEY, None)) is not None:
                table = json.loads(bytes(saved.tolist()))
            default, chosen = table
            for precision in (default, *chosen.values()):
                if precision not in PRECISIONS:
                    raise ValueError(f"{precision!r} is no precision")
                check_device(precision, self._frozen_device())
            if any(key.startswith(prefix) for key in state) or saved is not None:
                self._frozen_products = FrozenProducts(default, chosen)
        except (AttributeError, TypeError, ValueError) as error:
            errors.append(f"cannot load {prefix}{_KEY}: {error}")


skip_frames(FrozenRecurrent._loop, callees=True)
_uncompiled = disable_dynamo(FrozenRecurrent._loop)
