"""Validation, autograd, registration with torch.library, and the choice of kernel. Private."""
