"""Fused kernels for recurrent sequence models, as drop-in PyTorch modules.

The public interface is this module's `__all__`, `recurra.nn` and `recurra.functional`. Importing
`recurra.transformers` registers an attention back end with Hugging Face's library.
"""

from recurra import functional, nn
from recurra._adopt.convert import convert, revert
from recurra._adopt.explain import explain
from recurra._adopt.freeze import freeze
from recurra._adopt.switch import disable, enable
from recurra._core.routing import backend
from recurra._tools.compare import compare

__version__ = "0.1.0"
__all__ = [
    "backend",
    "compare",
    "convert",
    "disable",
    "enable",
    "explain",
    "freeze",
    "functional",
    "nn",
    "revert",
]
