"""Scaling features in the real model, where attention, norms and later MLPs are all free to respond."""

from collections.abc import Sequence
from dataclasses import replace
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
    amount: float
    """What is added to its code."""


def intervene(
    model: TracedModel, transcoders: Transcoders, ids: Sequence[int], trials: Sequence[Sequence[Change]]
) -> tuple[Tensor, Tensor]:
    """The last hidden state and the logits, after each list of changes."""
    size = max(_TOKENS_PER_PASS // len(ids), 1)
    results = []
    for start in range(0, len(trials), size):
        batch = trials[start : start + size]
        copies = torch.tensor(ids).expand(len(batch), -1)
        results.append(model.run(copies, _additions(transcoders, batch)))
    states, logits = zip(*results, strict=True)
    return torch.cat(states), torch.cat(logits)


def _additions(
    transcoders: Transcoders, trials: Sequence[Sequence[Change]]
) -> dict[int, tuple[Tensor, Tensor, Tensor]]:
    additions = {}
    for layer in range(transcoders.layers):
        writing = [
            (copy, *change)
            for copy, changes in enumerate(trials)
            for change in changes
            if transcoders.first_writer(layer) <= change.layer <= layer
        ]
        if writing:
            directions = transcoders.directions(layer)
            copies, layers, positions, indexes, amounts = (
                torch.tensor(column, device=directions.device) for column in zip(*writing, strict=True)
            )
            vectors = amounts[:, None] * directions[transcoders.rows(layer, layers, indexes)]
            additions[layer] = (copies, positions, vectors)
    return additions


def checked(graph: Graph, model: TracedModel, transcoders: Transcoders) -> Graph:
    """With its `faithfulness`: each of its most influential features is removed in turn."""
    features = np.flatnonzero(graph.are("feature"))
    places = features[np.argsort(-graph.influences[features], kind="stable")[:CHECKED_FEATURES]]
    nodes = [graph.nodes[at] for at in places]
    removals = [Change(node.layer, node.position, node.index or 0, -(node.activation or 0)) for node in nodes]
    states, _ = intervene(model, transcoders, graph.token_ids, [[], *([each] for each in removals)])
    reader = model.logit_readers(torch.tensor([graph.logits[0].index]))[0][0]
    measured = ((states[1:] - states[0]) @ reader).tolist()
    predicted = (-graph.effects()[places]).tolist()
    ablations = [Ablation(*change[:3], *both) for change, *both in zip(removals, predicted, measured, strict=True)]
    can_rank = min(len(set(predicted)), len(set(measured))) >= _FEWEST_CHECKED
    faithfulness = float(spearmanr(predicted, measured).statistic) if can_rank else None
    return replace(graph, ablations=ablations, faithfulness=faithfulness)
