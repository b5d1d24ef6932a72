"""The modules that `recurra.freeze` makes. Each has a class that derives from its original's."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.nn import Module

from recurra.nn._cells import GRUCell, LSTMCell, RNNCell
from recurra.nn._frozen.base import Frozen
from recurra.nn._frozen.builtin import FrozenCell, FrozenLayer
from recurra.nn._frozen.recurrent import FrozenRecurrent
from recurra.nn._layers import GRU, LSTM, RNN
from recurra.nn._recurrent import Recurrent

# recurra's come first, because they derive from torch's.
_MIXINS: dict[type, type[Frozen]] = {
    Recurrent: FrozenRecurrent,
    **dict.fromkeys((LSTM, GRU, RNN, torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN), FrozenLayer),
    **dict.fromkeys((LSTMCell, GRUCell, RNNCell), FrozenCell),
    **dict.fromkeys((torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell), FrozenCell),
}
FREEZABLE = tuple(_MIXINS)


@cache
def frozen_class(original: type) -> Any:
    """A subclass comes ahead of the mixin, so its `super().forward` is the frozen one."""
    if issubclass(original, Frozen):
        return original

    def reduce(module: Any, protocol: int) -> Any:
        return unpickle, (original,), module._frozen_as_plain(module.__getstate__())

    def set_state(module: Any, state: Any) -> None:
        super(made, module).__setstate__(state)
        module._frozen_restore()

    known = next(kind for kind in _MIXINS if issubclass(original, kind))
    bases = (_MIXINS[known], known) if original is known else (original, frozen_class(known))
    body = {"__module__": original.__module__, "__doc__": original.__doc__}
    methods = {"__reduce_ex__": reduce, "__setstate__": set_state}
    metaclass: Any = type(original)
    made: Any = metaclass(original.__name__, bases, body | methods)
    return made


def unpickle(original: type) -> Module:
    """Pickles name this function, so it must stay here."""
    kind = frozen_class(original)
    return kind.__new__(kind)  # type: ignore[no-any-return]
