"""Grouping a graph's features into a few named boxes, by their labels and their connections."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from sae_pipeline.analysis.circuits.graph import Graph, Node
from sae_pipeline.analysis.circuits.influence import input_shares

_FEATURES_GROUPED = 80
_CLUSTERS = 16
_SUPERNODES = 8
_TOKEN_BOXES = 3
_LOGIT_BOXES = 2
_SHOWN_LOGIT = 0.3
"""A further logit gets a box if it has this share of the first one's probability."""
_APART = 10.0
"""The distance between features at two positions, which is more than any other."""
_SAYS = 0.5
"""A feature says a token if this share of the influence of its outputs goes straight to that logit."""


class Supernode(NamedTuple):
    name: str
    members: list[int]
    """Places in the graph's nodes, the most influential first."""


def supernodes(graph: Graph) -> list[Supernode]:
    """The most influential groups. Each is at one position."""
    features = np.flatnonzero(graph.are("feature"))
    chosen = features[np.argsort(-graph.influences[features], kind="stable")[:_FEATURES_GROUPED]]
    if not len(chosen):
        return []
    shares = input_shares(graph.matrix)
    shares.data *= np.sign(graph.matrix.data)
    inputs = shares[chosen].toarray()
    outputs = shares[:, chosen].T.toarray() * (graph.influences + graph.logit_weights)
    first_logit = graph.are("logit").argmax()
    says = outputs[:, first_logit] > _SAYS * np.abs(outputs).sum(1)

    nodes = [graph.nodes[at] for at in chosen]
    positions = np.array([node.position for node in nodes])
    likeness = (_cosines(_words_in_labels(nodes)) + _cosines(inputs) + _cosines(outputs)) / 3
    distances = np.where(positions[:, None] == positions, 1 - likeness, _APART)
    clusters = np.ones(1, int)
    if len(chosen) > 1:
        tree = linkage(squareform(distances, checks=False).clip(0), "average")
        clusters = fcluster(tree, max(min(_CLUSTERS, len(chosen) // 2), len(set(positions))), "maxclust")

    weights = graph.influences[chosen]
    found = []
    for cluster in np.argsort(-np.bincount(clusters, weights), kind="stable")[: min(_SUPERNODES, clusters.max())]:
        own = np.flatnonzero(clusters == cluster)
        if len(own):
            token = str(graph.nodes[first_logit].label)
            is_saying = weights[own] @ says[own] > weights[own].sum() / 2
            name = f'say "{token.strip() or token}"' if is_saying else _typical_label([nodes[at] for at in own])
            found.append(Supernode(name, chosen[own].tolist()))
    return found


def pinned_at_first(graph: Graph) -> list[int]:
    """The tokens and the logits that the first view shows beside the supernodes."""
    tokens = [at for at in np.flatnonzero(graph.are("embedding")).tolist() if graph.nodes[at].position > 0]
    logits = np.flatnonzero(graph.are("logit")).tolist()
    likely = [at for at in logits if graph.logit_weights[at] >= _SHOWN_LOGIT * graph.logit_weights[logits[0]]]
    return sorted(tokens, key=lambda at: -graph.influences[at])[:_TOKEN_BOXES] + likely[:_LOGIT_BOXES]


def _words_in_labels(nodes: list[Node]) -> np.ndarray:
    """[nodes, words]. A word that many labels have counts for less."""
    words = [set(re.findall(r"\w+|(?<=\")[^\w\s\"]+(?=\")", (node.label or "").lower())) for node in nodes]
    counts = Counter(word for own in words for word in sorted(own))
    table = [[(word in own) * np.log(1 + len(nodes) / count) for word, count in counts.items()] for own in words]
    return np.array(table).reshape(len(nodes), len(counts))


def _cosines(rows: np.ndarray) -> np.ndarray:
    unit = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return np.asarray(unit @ unit.T)


def _typical_label(nodes: list[Node]) -> str:
    """That of the member whose words the group's influence agrees with most."""
    agreement = _cosines(_words_in_labels(nodes)) @ np.array([node.influence for node in nodes])
    best = nodes[int(agreement.argmax())]
    return best.label or f"feature {best.index} of layer {best.layer}"
