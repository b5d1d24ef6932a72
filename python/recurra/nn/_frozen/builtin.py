"""Frozen LSTM, GRU and RNN layers and cells.

The matrices leave the module's parameters. Biases and the norms' weights stay there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from recurra._compat import (
    WithoutFlatWeights,
    disable_dynamo,
    is_any_autocast_enabled,
    parameters_of,
    skip_frames,
)
from recurra._core import dispatch
from recurra._core.autocast import autocast_dtype, cast, without_autocast
from recurra._core.clean_thread import run_in_clean_thread
from recurra._core.packing import PRECISIONS, Matrix, check_device, check_finite
from recurra._recurrence import frozen
from recurra._recurrence.config import CELLS, GRU, KINDS, LSTM, PLAIN, ConfigFields, RNNConfig
from recurra._recurrence.cpu import try_module
from recurra._recurrence.options import MaskRequest
from recurra._recurrence.validate import rnn_kind, split_state
from recurra.nn._frozen.base import Choice, Frozen, without_backward
from recurra.nn._options import WithOptions
from recurra.nn._tracing import DropIn

# An integer matrix has other keys in a state dict, so that no float module takes it for its own.
_VALUES, _SCALES = "_quantized", "_scale"


class _Builtin(Frozen, DropIn):
    _frozen_single_step: ClassVar[bool]
    # Pickles hold these three; a matrix there is its values and scales.
    _frozen_kind: int
    _frozen_names: list[str]  # of torch's weights, in its order
    _frozen_matrices: dict[str, Matrix]
    # For each of those names, the extension's matrix or the name; and those read as tensors.
    _frozen_packed: list[Any]
    _frozen_floats: dict[str, Tensor | None]

    def _frozen_fields(self, options: Any) -> ConfigFields:
        raise NotImplementedError

    def _frozen_take(self, kind: int, names: list[str], prefix: str) -> None:
        own = vars(self)
        own["_frozen_kind"], own["_frozen_names"] = kind, names
        shapes = dict(RNNConfig(*self._frozen_fields(PLAIN)).weight_shapes())
        weights = {name: getattr(self, name) for name in names if name.startswith("weight")}
        for name, weight in weights.items():
            if weight.shape != shapes[name]:
                wanted, found = list(shapes[name]), list(weight.shape)
                raise ValueError(f"{prefix}{name} must have shape {wanted}, got {found}")
            parameters_of(self).pop(name, None)
        self._frozen_put({name: self._frozen_pack(name, w) for name, w in weights.items()})

    def _frozen_gates(self, name: str) -> int:
        """A normed GRU runs as a cell's program, which takes its matrices as they are."""
        is_normed = isinstance(self, WithOptions) and self.layer_norm is not None
        plain = name.startswith("weight_hr") or (is_normed and self._frozen_kind != LSTM)
        return 1 if plain else CELLS[self._frozen_kind].gates

    def _frozen_pack(self, name: str, weight: Tensor, precision: str = "float32") -> Matrix:
        return Matrix.of(weight, precision, self._frozen_gates(name))

    def _frozen_put(self, changed: dict[str, Matrix]) -> None:
        """A shallow copy keeps the tables that it had."""
        own = vars(self)
        own["_frozen_matrices"] = matrices = own.get("_frozen_matrices", {}) | changed
        own["_frozen_floats"] = {}
        own["_frozen_packed"] = [
            matrices[n].packed if n in matrices else n for n in self._frozen_names
        ]

    def _frozen_choices(self) -> list[Choice]:
        def choice(name: str, matrix: Matrix) -> Choice:
            @cache
            def made(precision: str) -> Matrix:
                same = precision == matrix.precision
                return matrix if same else self._frozen_pack(name, matrix.as_floats(), precision)

            def read() -> Tensor:
                found = self._frozen_floats[name] = _read_only(matrix)
                return found

            def put(values: Tensor, scales: Tensor) -> None:
                self._frozen_put({name: Matrix(values, scales, matrix.gates)})

            is_first = name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0")
            return Choice(
                name, is_first, lambda own: self._frozen_put({name: made(own)}), read, put
            )

        return [choice(*item) for item in self._frozen_matrices.items()]

    def _frozen_contents(self) -> dict[str, Matrix]:
        return self._frozen_matrices

    def _frozen_was_read(self) -> bool:
        return bool(self._frozen_floats)

    def _frozen_device(self) -> torch.device:
        return next(iter(self._frozen_matrices.values())).device

    def _frozen_move(self, device: torch.device) -> None:
        if device == self._frozen_device():
            return
        matrices = self._frozen_matrices
        for matrix in matrices.values():
            check_device(matrix.precision, device)
        self._frozen_put(
            {
                name: self._frozen_pack(name, m.as_floats().to(device))
                for name, m in matrices.items()
            }
        )

    # Calls

    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None, reset: Any = None) -> Any:
        if is_dynamo_compiling():
            return _uncompiled(self, input, hx, lengths=lengths, reset=reset)
        kind = self._frozen_kind
        if lengths is None and reset is None:
            found = try_module(kind, self._frozen_single_step, self, input, hx, None)
            if found is not None:
                return found
        if isinstance(input, Proxy):  # a subclass's forward is being traced
            tracer: Any = input.tracer
            named = {"lengths": lengths, "reset": reset}
            return tracer.create_proxy("call_method", "_own_forward", (self, input, hx), named)
        h, c = split_state(hx) if kind == LSTM else (hx, None)
        found = self._frozen_run(input, h, c, lengths, reset)
        state = found[1:] if kind == LSTM else found[1]
        return state if found[0] is None else (found[0], state)

    def _frozen_run(self, input: Any, h: Any, c: Any, lengths: Any, reset: Any) -> Any:
        packed = input if isinstance(input, PackedSequence) else None
        x = packed.data if packed else input
        if is_any_autocast_enabled() and autocast_dtype(x):
            x, h, c = (cast(t, torch.float32) for t in (x, h, c))
            with without_autocast(x):
                x = PackedSequence(x, *packed[1:]) if packed else x
                return self._frozen_run(x, h, c, lengths, reset)
        options, request, norms = PLAIN, None, list[Tensor]()
        if isinstance(self, WithOptions) and self._has_options:
            options, norms, request = self._asked(self._frozen_kind, lengths, reset)
        elif lengths is not None or reset is not None:
            request = MaskRequest(lengths, reset)
        fields = self._frozen_fields(options)
        if self._frozen_single_step and (packed or lengths is not None):
            raise TypeError("a cell takes one step, so it takes no lengths and no PackedSequence")
        dropout = self.dropout if self.training and not self._frozen_single_step else 0.0
        call = frozen.FrozenCall(fields, request, dropout, packed)
        matrices = self._frozen_matrices
        weights = [matrices.get(name) or getattr(self, name) for name in self._frozen_names]
        call.float_weights = lambda: [*self._frozen_tensors(), *norms]
        arguments = (x, h, c, [*weights, *norms])

        def run() -> Any:
            output, *state = dispatch.run(call, call.stand_in(arguments), self)
            return output.data if packed else output, *state

        output, h, c = without_backward(self, run, arguments[:3]) if is_grad_enabled() else run()
        return PackedSequence(output, *packed[1:]) if packed else output, h, c

    # The matrices as tensors, for code that reads or replaces them

    def _frozen_tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._frozen_names]

    def __getattr__(self, name: str) -> Any:
        if (matrix := vars(self).get("_frozen_matrices", {}).get(name)) is None:
            return super().__getattr__(name)
        if is_dynamo_compiling():
            return disable_dynamo(getattr)(self, name)
        if (found := self._frozen_floats.get(name)) is None:
            found = run_in_clean_thread(partial(_read_only, matrix), matrix.device)
            # Kept from the second look on: a forward that reads it cannot unpack it on every call.
            self._frozen_floats[name] = found if name in self._frozen_floats else None
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if (old := vars(self).get("_frozen_matrices", {}).get(name)) is None:
            return super().__setattr__(name, value)
        if not isinstance(value, Tensor) or (value.dtype, value.shape) != (
            torch.float32,
            old.shape,
        ):
            raise ValueError(f"{name} must be a float32 tensor of shape {list(old.shape)}")
        check_finite(name, value)
        return self._frozen_put({name: self._frozen_pack(name, value, old.precision)})

    def extra_repr(self) -> str:
        used = {matrix.precision for matrix in self._frozen_matrices.values()}
        return f"{super().extra_repr()}, frozen={'/'.join(p for p in PRECISIONS if p in used)}"

    # Saving and loading

    # Not those of torch's layers, which look after the list of weights.
    __getstate__, __setstate__ = torch.nn.Module.__getstate__, torch.nn.Module.__setstate__

    def _frozen_as_plain(self, state: dict[str, Any]) -> dict[str, Any]:
        state = {k: v for k, v in state.items() if k not in ("_frozen_packed", "_frozen_floats")}
        plain = {name: matrix.plain() for name, matrix in self._frozen_matrices.items()}
        return state | {"_frozen_matrices": plain}

    def _frozen_restore(self) -> None:
        if "_frozen_packed" not in vars(self):
            for name, (values, scales) in vars(self).pop("_frozen_matrices").items():
                self._frozen_put({name: Matrix(values, scales, self._frozen_gates(name))})

    def _own_state(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, matrix in self._frozen_matrices.items():
            values, scales = run_in_clean_thread(matrix.plain, matrix.device)
            own = {"": values} if scales is None else {_VALUES: values, _SCALES: scales}
            found |= {name + end: part for end, part in own.items()}
        return found

    def _own_load(
        self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> None:
        """Each matrix takes the precision that it was saved in."""
        for name, old in self._frozen_matrices.items():
            key = prefix + name
            keys = [key + _VALUES, key + _SCALES] if key + _VALUES in state else [key]
            missing += [own for own in keys if own not in state]
            parts = [state.pop(own) for own in keys if own in state]
            try:
                if len(parts) == len(keys):
                    self._frozen_put({name: _loaded(old, parts)})
            except ValueError as error:
                errors.append(f"cannot load {keys[0]}: {error}")


def _loaded(old: Matrix, parts: Sequence[Any]) -> Matrix:
    """From floats, or from integers and their scales."""
    for part, shape in zip(parts, (old.shape, old.shape[:1]), strict=False):
        if (found := getattr(part, "shape", type(part).__name__)) != shape:
            raise ValueError(f"it needs a tensor of {shape}, but the checkpoint has {found}")
    *integers, floats = parts if old.device.type == "meta" else (p.to(old.device) for p in parts)
    are_integers = all(own.dtype in (torch.int16, torch.int8) for own in integers)
    if not (are_integers and floats.is_floating_point()):
        raise ValueError(f"the checkpoint has {' and '.join(str(p.dtype) for p in parts)}")
    check_finite("it", floats := floats.float())
    return Matrix(integers[0], floats, old.gates) if integers else Matrix(floats, None, old.gates)


# Dynamo leaves a layer's frame to Python, and would then compile the functions that it calls.
skip_frames(_Builtin.forward, callees=True)
_uncompiled = disable_dynamo(_Builtin.forward)


def _read_only(matrix: Matrix) -> Tensor:
    """An edit would not reach the packed copy, and torch refuses to edit an inference tensor."""
    with torch.inference_mode():
        return matrix.as_floats()


class FrozenCell(_Builtin):
    _frozen_single_step = True

    def _frozen_begin(self, precision: str, prefix: str) -> None:
        kind = LSTM if isinstance(self, torch.nn.LSTMCell) else GRU
        if isinstance(self, torch.nn.RNNCell):
            kind = rnn_kind(self.nonlinearity)
        names, biases = ["weight_ih", "weight_hh"], ["bias_ih", "bias_hh"]
        given = [bias for name in biases if (bias := getattr(self, name)) is not None]
        for name in biases if given else ():
            names.append(name)
            if getattr(self, name) is None:
                setattr(self, name, torch.nn.Parameter(torch.zeros_like(given[0]), False))
        self._frozen_take(kind, names, prefix)

    def _frozen_fields(self, options: Any) -> Any:
        sizes, bias = (self.input_size, self.hidden_size), len(self._frozen_names) > 2
        return self._frozen_kind, *sizes, 0, 1, bias, False, False, True, options


class FrozenLayer(_Builtin, WithoutFlatWeights):
    _frozen_single_step = False

    def _frozen_begin(self, precision: str, prefix: str) -> None:
        self._frozen_take(KINDS[vars(self)["mode"]], self._drop_flat_weights(), prefix)

    def _frozen_fields(self, options: Any) -> Any:
        sizes = (self.input_size, self.hidden_size, self.proj_size, self.num_layers)
        form = (self.bias, self.bidirectional, self.batch_first, False)
        return self._frozen_kind, *sizes, *form, options
