"""What the kernels of all families share: launching, operands and activations."""
