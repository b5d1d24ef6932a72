"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Container, Sequence


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Container[int] = ()
) -> str:
    """`right` has the indices of the columns to align on the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(
        "  ".join(
            text.rjust(widths[i]) if i in right else text.ljust(widths[i])
            for i, text in enumerate(line)
        ).rstrip()
        for line in lines
    )
