"""The result of `attribute`: a tensor that shows itself as a ranked table."""

from html import escape
from typing import Any, NamedTuple, Self

import torch
from tabulate import tabulate
from torch import Tensor

from sae_pipeline.analysis.inference.attribution import Question
from sae_pipeline.models.tokens import printable

_RANKED = 32
_SHOWN = 12


class Effect(NamedTuple):
    effect: float
    number: int
    label: str | None
    reliable: bool | None
    position: int
    token: str | None
    """None for a patch or a pooled vector."""
    activation: float
    measured: bool
    """By ablation, and not estimated from the gradient."""


class Effects(Tensor):
    """[positions, latents]. What is computed from it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    question: Question
    ranked: list[Effect]
    """The largest effects of either sign, the largest first."""

    @classmethod
    def of(
        cls,
        effects: Tensor,
        codes: Tensor,
        is_measured: Tensor,
        question: Question,
        tokens: list[str] | None,
        features: Any,
    ) -> Self:
        """`features` has the labels, if there are any."""
        plain = effects if type(effects) is Tensor else effects.cpu()  # a tensor can be of only one subclass
        result = plain.as_subclass(cls)
        result.question = question
        result.ranked = []
        largest = effects.abs().flatten().topk(min(_RANKED, int(effects.count_nonzero()))).indices
        for index in largest.tolist():
            position, number = divmod(index, effects.shape[1])
            known = features[number] if features else None
            effect = Effect(
                effect=float(effects[position, number]),
                number=number,
                label=known and known.label,
                reliable=known and known.reliable,
                position=position,
                token=tokens[position] if tokens else None,
                activation=float(codes[position, number]),
                measured=bool(is_measured[position, number]),
            )
            result.ranked.append(effect)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which `torch.load` opens without trusting any class."""
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def _title(self) -> str:
        target, probability, versus, _ = self.question
        against = "" if versus is None else f", against that of {versus!r}"
        return f"What each feature adds to the logit of {target!r} (probability {probability:.1%}){against}"

    def _table(self, form: str) -> str:
        rows = []
        for each in self.ranked[:_SHOWN]:
            effect = f"{each.effect:+.3f}{'' if each.measured else ' (estimate)'}"
            label = printable(each.label or "") + (" (unreliable)" if each.reliable is False else "")
            place = f"{each.position} {'' if each.token is None else repr(each.token)}"
            rows.append((effect, place, f"#{each.number}", f"{each.activation:.3g}", label))
        headers = ("Effect", "Position", "Feature", "Activation", "Label")
        return str(tabulate(rows, headers, tablefmt=form, disable_numparse=True))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self._title()}\n{self._table('simple')}"

    def _repr_html_(self) -> str:
        return f"<div>{escape(self._title())}{self._table('html')}</div>"
