"""What all families share: dispatch, autograd, op registration, checks and autotuning."""
