"""The strongest features on each token of one input."""

from html import escape
from typing import Any, NamedTuple

from torch import Tensor

from sae_pipeline.models.tokens import printable


class Firing(NamedTuple):
    number: int
    activation: float
    label: str | None
    reliable: bool | None

    @property
    def caveat(self) -> str:
        return " (unreliable)" if self.reliable is False else ""

    def __str__(self) -> str:
        label = f" {printable(self.label)}{self.caveat}" if self.label else ""
        return f"{self.activation:6.3g}  #{self.number}{label}"


class Token(NamedTuple):
    position: int
    token: str | None
    """None for a picture's patch."""
    features: list[Firing]
    """The strongest first."""


class Top(list[Token]):
    @classmethod
    def of(cls, codes: Tensor, tokens: list[str] | None, k: int, features: Any) -> "Top":
        """`codes` is [positions, latents], and `features` has the labels, if there are any."""
        values, numbers = (each.tolist() for each in codes.topk(min(k, codes.shape[1])))

        def firing(number: int, value: float) -> Firing:
            known = features[number] if features else None
            return Firing(number, value, known and known.label, known and known.reliable)

        return cls(
            Token(at, tokens[at] if tokens else None, [firing(*pair) for pair in zip(*own, strict=True) if pair[1] > 0])
            for at, own in enumerate(zip(numbers, values, strict=True))
        )

    def __repr__(self) -> str:
        names = [f"{each.position:>3} {'' if each.token is None else repr(each.token)}" for each in self]
        width = min(max(map(len, names), default=0), 24)
        return "\n".join(
            f"{'' if at else name:<{width}} {firing}".rstrip()
            for name, each in zip(names, self, strict=True)
            for at, firing in enumerate(each.features or [""])
        )

    def _repr_html_(self) -> str:
        largest = max((firing.activation for each in self for firing in each.features), default=1)

        def cell(firing: Firing) -> str:
            shade = 0.7 * firing.activation / largest
            opacity = 0.55 if firing.reliable is False else 1
            return (
                f'<td style="text-align:left;background:rgba(255,136,40,{shade:.2f})"><b>#{firing.number}</b> '
                f'{firing.activation:.3g}<br><bdi style="opacity:{opacity}">{escape(firing.label or "")}'
                f"{firing.caveat}</bdi></td>"
            )

        rows = (
            f'<tr><td>{each.position}</td><td style="text-align:left;white-space:pre"><code>'
            f"{escape('' if each.token is None else repr(each.token))}</code></td>"
            f"{''.join(map(cell, each.features))}</tr>"
            for each in self
        )
        return f"<table>{''.join(rows)}</table>"
