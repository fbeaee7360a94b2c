"""Setting features' codes in the real model, where attention, norms and later MLPs are all free to respond."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from sae_pipeline.analysis.circuits.graph import Ablation, Graph
from sae_pipeline.analysis.circuits.model import TracedModel
from sae_pipeline.analysis.circuits.transcoders import Transcoders

CHECKED_FEATURES = 32
_FEWEST_CHECKED = 5
_TOKENS_PER_PASS = 2048


class Change(NamedTuple):
    layer: int
    position: int
    feature: int
    code: float
    """It is held at this, whatever the changes in earlier layers would make of it."""


def intervene(
    model: TracedModel, transcoders: Transcoders, ids: Sequence[int], trials: Sequence[Sequence[Change]]
) -> tuple[Tensor, Tensor]:
    """The last hidden state and the logits, after each list of changes."""
    size = max(_TOKENS_PER_PASS // len(ids), 1)
    results = []
    for start in range(0, len(trials), size):
        batch = trials[start : start + size]
        copies = torch.tensor(ids).expand(len(batch), -1)
        clamps = _Clamps(transcoders, batch)
        with ExitStack() as hooks:
            for layer in range(transcoders.layers):
                hooks.enter_context(model.hooked(layer, transcoders.read_hook, partial(clamps.read, layer)))
                hooks.enter_context(model.hooked(layer, "hook_mlp_out", partial(clamps.write, layer)))
            results.append(model.run(copies))
    states, logits = zip(*results, strict=True)
    return torch.cat(states), torch.cat(logits)


class _Clamps:
    """The changes of one pass, in which each trial has its own copy of the prompt."""

    def __init__(self, transcoders: Transcoders, trials: Sequence[Sequence[Change]]) -> None:
        self._transcoders = transcoders
        self._device = transcoders.directions(0).device
        changes = [change for trial in trials for change in trial]
        places = [(copy, *change[:3]) for copy, trial in enumerate(trials) for change in trial]
        columns = torch.tensor(places, dtype=torch.long, device=self._device).view(-1, 4).T
        self._copies, self._layers, self._positions, self._features = columns
        self._wanted = torch.tensor([change.code for change in changes], dtype=torch.float32, device=self._device)
        self._amounts = torch.zeros_like(self._wanted)

    def read(self, layer: int, signal: Tensor) -> None:
        """Finds how far that layer's codes are from those that are wanted."""
        own = self._layers == layer
        if own.any():
            rows = signal.to(self._device)[self._copies[own], self._positions[own]].float()
            codes = self._transcoders.codes_of_layer(layer, rows)
            self._amounts[own] = self._wanted[own] - codes.gather(1, self._features[own, None])[:, 0]

    def write(self, layer: int, signal: Tensor) -> Tensor | None:
        """Adds those amounts of the features' directions to what the MLP writes."""
        transcoders = self._transcoders
        writing = (self._layers >= transcoders.first_writer(layer)) & (self._layers <= layer)
        if not writing.any():
            return None
        rows = transcoders.rows(layer, self._layers[writing], self._features[writing])
        vectors = self._amounts[writing, None] * transcoders.directions(layer)[rows]
        places = (self._copies[writing].to(signal.device), self._positions[writing].to(signal.device))
        return signal.float().index_put(places, vectors.to(signal.device), accumulate=True)


def checked(graph: Graph, model: TracedModel, transcoders: Transcoders) -> Graph:
    """With its `faithfulness`: each of its most influential features is removed in turn."""
    features = np.flatnonzero(graph.are("feature"))
    places = features[np.argsort(-graph.influences[features], kind="stable")[:CHECKED_FEATURES]]
    nodes = [graph.nodes[at] for at in places]
    removals = [Change(node.layer, node.position, node.index or 0, 0) for node in nodes]
    states, _ = intervene(model, transcoders, graph.token_ids, [[], *([each] for each in removals)])
    reader = model.logit_readers(torch.tensor([graph.logits[0].index]))[0][0]
    measured = ((states[1:] - states[0]) @ reader).tolist()
    predicted = (-graph.effects()[places]).tolist()
    ablations = [Ablation(*change[:3], *both) for change, *both in zip(removals, predicted, measured, strict=True)]
    can_rank = min(len(set(predicted)), len(set(measured))) >= _FEWEST_CHECKED
    faithfulness = float(spearmanr(predicted, measured).statistic) if can_rank else None
    return replace(graph, ablations=ablations, faithfulness=faithfulness)
