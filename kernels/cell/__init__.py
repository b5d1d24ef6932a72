"""Triton kernels that are generated from a cell's program."""
