"""Validation, autograd, registration with torch.library, and the choice of kernel. Private."""

from recurra.ops import layer_ops  # noqa: F401 (registers the ops)
