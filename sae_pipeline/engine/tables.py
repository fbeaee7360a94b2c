"""Rows of text in aligned columns."""

from collections.abc import Sequence
from typing import Any


def table_lines(rows: Sequence[Sequence[Any]], right: Sequence[int] = ()) -> list[str]:
    """The columns numbered in `right` are aligned to the right."""
    from tabulate import tabulate

    if not rows:
        return []
    alignment = ["right" if column in right else "left" for column in range(len(rows[0]))]
    table: str = tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True)
    return table.splitlines()
