"""How much each code adds to a logit at the last position."""

from collections.abc import Callable

import torch
from torch import Tensor

from sae_pipeline.config.activations import Site
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import from_rows, intercept, run_checked, to_rows

_LOGITS_PER_BATCH = 1 << 25


class Attribution:
    """Of one text. The score is the logit of `target`, less that of `versus`."""

    def __init__(self, adapter: ModelAdapter, site: Site, items: Items, target: int, versus: int | None) -> None:
        self._adapter = adapter
        self._site = site
        self._items = items
        self._target = target
        self._versus = versus

    def _scores(self, change: Callable[[Tensor], Tensor], copies: int = 1) -> Tensor:
        def handler(signal: Tensor) -> Tensor:
            return from_rows(change(to_rows(signal, self._site).float()), signal, self._site)

        assert self._items.lengths is not None
        items = Items(self._items.inputs.expand(copies, -1), [0] * copies, self._items.lengths.expand(copies))
        with intercept(self._adapter.find(self._site.module), self._site, handler):
            logits = run_checked(self._adapter, items)[:, -1].float()
        return logits[:, self._target] - (0 if self._versus is None else logits[:, self._versus])

    def gradient(self) -> tuple[Tensor, Tensor]:
        """The site's rows, and the score's gradient by them: both [positions, width]."""
        leaves = []

        def as_leaf(rows: Tensor) -> Tensor:
            leaves.append(rows.detach().requires_grad_())
            return leaves[0].clone()

        with torch.inference_mode(False), torch.enable_grad():
            (found,) = torch.autograd.grad(self._scores(as_leaf)[0], leaves[0])
        return leaves[0][0].detach(), found[0]

    @torch.no_grad()
    def ablations(self, positions: Tensor, removed: Tensor) -> Tensor:
        """By how much the score falls when each of the vectors is taken from the row at its position."""
        size = max(_LOGITS_PER_BATCH // (self._items.inputs.shape[1] * self._adapter.spec.text["vocabulary_size"]), 1)
        clean = self._scores(lambda rows: rows)
        found = []
        for at, vectors in zip(positions.split(size), removed.split(size), strict=True):

            def without(rows: Tensor, at: Tensor = at, vectors: Tensor = vectors) -> Tensor:
                places = torch.arange(len(at), device=rows.device), at.to(rows.device)
                return rows.index_put(places, -vectors.to(rows.device), accumulate=True)

            found.append(clean - self._scores(without, len(at)))
        return torch.cat(found)
