"""The end of a program that knows nothing of recurra."""

import sys
import time

import torch


def finish(call):
    """Saves the results and some times to the file that the first argument names."""
    results, times, end = call(), [], time.perf_counter() + 3
    while len(times) < 6 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.save((torch.cat([part.flatten() for part in results]), times[2:]), sys.argv[1])
