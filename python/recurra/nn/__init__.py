"""Drop-in subclasses of torch's modules, and modules that torch lacks."""

from recurra.nn._attention import AdditiveAttention, LocationSensitiveAttention, LuongAttention
from recurra.nn._cells import GRUCell, LSTMCell, RNNCell
from recurra.nn._decoder import AttentionDecoder, DecoderState
from recurra.nn._layers import GRU, LSTM, RNN
from recurra.nn._memory import PreparedMemory
from recurra.nn._mix import ScalarMix, TransparentAttention
from recurra.nn._multihead import MultiheadAttention
from recurra.nn._recurrent import Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdditiveAttention",
    "AttentionDecoder",
    "DecoderState",
    "GRUCell",
    "LSTMCell",
    "LocationSensitiveAttention",
    "LuongAttention",
    "MultiheadAttention",
    "PreparedMemory",
    "RNNCell",
    "Recurrent",
    "ScalarMix",
    "TransparentAttention",
]

# Pickles record this name, which lets the private files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
