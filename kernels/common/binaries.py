"""What the C++ launcher needs to know of a kernel that Triton has compiled."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from recurra._core import launcher

from .arguments import leaves

# After a kernel's own parameters come two pointers to Triton's scratch memory.
_HIDDEN = 2
# How the launcher passes a word: not at all, as float32, as float64, or else ("i") as it is.
_ROLES = {"constexpr": "-", "fp32": "f", "fp64": "d"}


class Binary(NamedTuple):
    """csrc/launch/module.cpp reads the fields by position."""

    function: int
    context: int
    device: int
    threads: int
    shared_bytes: int
    cooperative: bool
    roles: str  # of the arguments' leaves
    compiled: Any  # Triton unloads the function when this is freed


def describe(compiled: Any, arguments: tuple[Any, ...], device: int) -> Binary | None:
    """Loads it on the current device. None if it needs more than a plain launch, or if its PTX has
    other parameters than the launcher would pass, as it might with a later Triton."""
    types = tuple(compiled.src.signature.values())[: len(arguments)]
    roles = "".join(_ROLES.get(name, "i") for name in leaves(types))
    floats = [isinstance(leaf, float) for leaf in leaves(arguments)]
    entry = re.search(r"\.entry\s+\w+\(([^)]*)\)", compiled.asm["ptx"])
    passed = len(roles) - roles.count("-") + _HIDDEN
    if not entry or entry[1].count(".param") != passed or floats != [r in "fd" for r in roles]:
        return None
    needs = compiled.metadata
    if needs.global_scratch_size or needs.profile_scratch_size or needs.launch_pdl:
        return None
    if needs.num_ctas != 1:
        return None
    compiled._init_handles()
    return Binary(
        compiled.function,
        launcher.native.primary_context(device),
        device,
        32 * needs.num_warps,
        needs.shared,
        bool(needs.launch_cooperative_grid),
        roles,
        compiled,
    )
