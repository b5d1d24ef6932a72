"""A barrier among programs that run at the same time, as a cooperative launch guarantees.

Its counter starts at zero and only grows: at the n-th meeting, each waits for n arrivals of all. It
comes in two halves, so that a program can start its next loads between them.
"""

import triton
import triton.language as tl

# The counters of different groups lie this many apart, each in a cache line of its own.
SPACING = tl.constexpr(16)


@triton.jit
def arrive(counter: tl.tensor) -> None:
    """Publishes what this program has stored."""
    tl.debug_barrier()  # one thread releases, for all
    tl.atomic_add(counter, 1, sem="release", scope="gpu")


@triton.jit
def wait(counter: tl.tensor, arrivals: tl.tensor) -> None:
    """Read what the others published with ".cg": the level-1 caches are not coherent."""
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < arrivals:
        pass
    tl.debug_barrier()
