"""The fused ops as functions of their tensors."""

from recurra.functional._attention import additive_attention, dot_attention
from recurra.functional._flex import flex_attention
from recurra.functional._mix import layer_mix
from recurra.functional._recurrence import gru, gru_cell, lstm, lstm_cell, rnn, rnn_cell

__all__ = [
    "additive_attention",
    "dot_attention",
    "flex_attention",
    "gru",
    "gru_cell",
    "layer_mix",
    "lstm",
    "lstm_cell",
    "rnn",
    "rnn_cell",
]

# Pickles record this name, which lets the private files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
