"""Drop-in subclasses of torch's recurrent modules."""

from recurra.nn._cells import GRUCell, LSTMCell, RNNCell
from recurra.nn._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

# Pickles record this name, which lets the private files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
