"""What `steer` returns."""

from collections.abc import Mapping
from html import escape
from typing import Any

from tabulate import tabulate

from sae_pipeline.models.tokens import printable


class Steering(dict[int, float]):
    """Each steered feature's amount, by its number. It shows itself as a table with the labels."""

    def __init__(self, amounts: Mapping[int, float], features: Any, check: str | None) -> None:
        """`features` has the labels, if there are any."""
        super().__init__(amounts)
        self._features = features
        self.check = check
        """How sampled texts fared with these amounts, if `steer` chose them."""

    def _label(self, number: int) -> str:
        return printable(self._features[number].label or "") if self._features else ""

    def _table(self, form: str) -> str:
        rows = [(f"#{number}", f"{amount:.3g}", self._label(number)) for number, amount in self.items()]
        return str(tabulate(rows, ("Feature", "Amount", "Label"), tablefmt=form, disable_numparse=True))

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self._table("simple"), self.check]))

    def _repr_html_(self) -> str:
        return f"<div>{self._table('html')}{escape(self.check or '')}</div>"
