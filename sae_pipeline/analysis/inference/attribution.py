"""How much each code adds to a logit."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sae_pipeline.analysis.inference.heads import Readout
from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.models.adapter import Items, ModelSpec
from sae_pipeline.models.hooks import from_rows, intercept, to_rows
from sae_pipeline.models.positions import pool

_LOGITS_PER_BATCH = 1 << 25
_LEAST_SHARE_READ = 0.2
_MOSTLY_UNREAD = (
    "At this site, the prediction depends mostly on positions that the SAE was not trained on, such as a class or mask "
    "token, so these effects explain little of it. Use an earlier layer, or train with `keep` or `positions: class`."
)


class Question(NamedTuple):
    """What is explained."""

    target: str
    probability: float
    versus: str | None
    caveat: str | None = None


class Attribution:
    """Of one input. The score is the logit of `target`, less that of `versus`."""

    def __init__(
        self,
        readout: Readout,
        site: Site,
        items: Items,
        target: str | int | None,
        versus: str | int | None,
        read_positions: Tensor,
        spec: ModelSpec,
    ) -> None:
        """`read_positions` is the mask of those that the SAE reads. A pooled SAE's codes move all of them alike."""
        self._readout = readout
        self._site = site
        self._items = items
        self._read_positions = read_positions
        self._is_pooled = spec.config.positions == "pooled"
        self._normalizes = spec.normalizes
        self._versus = None if versus is None else readout.number_of(versus)
        wanted = None if target is None else readout.number_of(target)
        probabilities = readout.logits(items)[0].softmax(0)
        self._logit_count = len(probabilities)
        self._target = int(probabilities.argmax()) if wanted is None else wanted
        other = None if self._versus is None else readout.name_of(self._versus)
        self.question = Question(readout.name_of(self._target), float(probabilities[self._target]), other)

    def effects(self, sae: Sae, codes: Tensor, exact: int) -> tuple[Tensor, Tensor]:
        """[positions, latents] like `codes`: the effects, and which of them were measured by ablation."""
        x, gradient = (each.to(codes.device) for each in self._gradient())
        mask = self._read_positions.to(codes.device)
        if gradient[mask].square().sum() <= _LEAST_SHARE_READ * gradient.square().sum():
            self.question = self.question._replace(caveat=_MOSTLY_UNREAD)
        if self._is_pooled:
            x = pool(x, mask)
            gradient = gradient[mask].sum(0, keepdim=True)
        length = x.norm(dim=1, keepdim=True) if self._normalizes else 1
        scales = length * sae.decoded_scale(x / length)
        effects = codes * scales * (gradient @ sae.W_dec.T)
        is_measured = torch.zeros_like(effects, dtype=torch.bool)
        count = min(exact, int(effects.count_nonzero()))
        if count:
            at, number = torch.unravel_index(effects.abs().flatten().topk(count).indices, effects.shape)
            removed = codes[at, number, None] * scales[at] * sae.W_dec[number]
            effects[at, number] = self._ablations(at, removed).to(effects)
            is_measured[at, number] = True
        return effects, is_measured

    def _scores(self, change: Callable[[Tensor], Tensor], copies: int = 1) -> Tensor:
        def handler(signal: Tensor) -> Tensor:
            return from_rows(change(to_rows(signal, self._site).float()), signal, self._site)

        inputs = self._items.inputs
        lengths = None if self._items.lengths is None else self._items.lengths.expand(copies)
        items = Items(inputs.expand(copies, *inputs.shape[1:]), [0] * copies, lengths)
        with intercept(self._readout.adapter.find(self._site.module), self._site, handler):
            logits = self._readout.logits(items)
        return logits[:, self._target] - (0 if self._versus is None else logits[:, self._versus])

    def _gradient(self) -> tuple[Tensor, Tensor]:
        """The site's rows, and the score's gradient by them: both [positions, width]."""
        leaves = []

        def as_leaf(rows: Tensor) -> Tensor:
            leaves.append(rows.detach().requires_grad_())
            return leaves[0].clone()

        with torch.inference_mode(False), torch.enable_grad():
            (found,) = torch.autograd.grad(self._scores(as_leaf)[0], leaves[0])
        return leaves[0][0].detach(), found[0]

    @torch.no_grad()
    def _ablations(self, positions: Tensor, removed: Tensor) -> Tensor:
        """By how much the score falls when each of the vectors is taken from the row at its position."""
        logits_per_copy = self._items.inputs.shape[1] * self._logit_count
        size = min(max(_LOGITS_PER_BATCH // logits_per_copy, 1), self._readout.most_per_batch)
        clean = self._scores(lambda rows: rows)
        found = []
        for at, vectors in zip(positions.split(size), removed.split(size), strict=True):

            def without(rows: Tensor, at: Tensor = at, vectors: Tensor = vectors) -> Tensor:
                vectors = vectors.to(rows.device)
                if self._is_pooled:
                    return rows - vectors[:, None] * self._read_positions.to(rows.device)[:, None]
                places = torch.arange(len(at), device=rows.device), at.to(rows.device)
                return rows.index_put(places, -vectors, accumulate=True)

            found.append(clean - self._scores(without, len(at)))
        return torch.cat(found)
