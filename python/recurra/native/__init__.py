"""The bridge from tensors to the C++ kernels. Private."""
