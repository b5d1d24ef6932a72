"""What `explain` and the switch's report have in common."""

from __future__ import annotations

from recurra._core import extension
from recurra._core.routing import Route


class Report(str):
    """Text that shows as it prints, also at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def describe(route: Route) -> str:
    if route.backend == "cpu":
        return f"cpu kernel ({extension.selected_instruction_set()})"
    if route.backend in ("triton", "cuda"):
        return f"{route.backend} kernel" + (f" ({route.strategy})" if route.strategy else "")
    if route.backend == "sdpa":
        return "torch's scaled_dot_product_attention, which is faster here"
    names = {"stock": "stock torch", "loop": "Python loop", "stages": "stages"}
    name = names.get(route.backend, "reference")
    return f"{name}: {route.reason}" if route.reason else name
