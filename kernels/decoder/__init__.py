"""The decoder's loop, on the recurrent and attention kernels."""
