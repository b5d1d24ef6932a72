"""Triton kernels, installed as recurra.kernels. Private; its modules import Triton."""
