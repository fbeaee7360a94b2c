"""Grouping a graph's features into a few named boxes, by their labels and their connections."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from sae_pipeline.analysis.circuits.graph import Graph, Node
from sae_pipeline.analysis.circuits.influence import input_shares

_FEATURES_GROUPED = 80
_CLUSTERS = 10
_SUPERNODES = 8
_LEAST_SHOWN_SHARE = 0.01
"""Of all the groups' influence. A group with less would only be in the way."""
_TOKEN_BOXES = 3
_LOGIT_BOXES = 2
_SHOWN_LOGIT = 0.3
"""A further logit gets a box if it has this share of the first one's probability."""
_LEAST_NAMED_SHARE = 0.5
"""Of a group's influence. With less under reliable labels, none of them names it."""
_APART = 100.0
"""How far one position is from the next, which is more than any other distance."""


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

    nodes = [graph.nodes[at] for at in chosen]
    places = np.array([(_APART * node.position, node.layer / graph.layers) for node in nodes])
    described = np.hstack([_unit(_words_in_labels(nodes)), _unit(inputs), _unit(outputs), places])
    clusters = np.ones(1, int)
    if len(chosen) > 1:  # Ward's method gives groups of like size, and not one large one beside many single features
        count = max(min(_CLUSTERS, len(chosen) // 2), len({node.position for node in nodes}) + _CLUSTERS // 4)
        clusters = fcluster(linkage(described, "ward"), count, "maxclust")

    by_cluster = [chosen[clusters == cluster].tolist() for cluster in np.unique(clusters)]
    names = [_name(graph, [graph.nodes[at] for at in own]) for own in by_cluster]

    # Clusters that a reader could not tell apart are one group. If none has a name, their features tell them apart.
    members: dict[tuple[int, str], list[int]] = {}
    for own, name in zip(by_cluster, names, strict=True):
        first = graph.nodes[own[0]]
        by_number = f"feature {first.index} of layer {first.layer}{' and others' if own[1:] else ''}"
        members.setdefault((first.position, name or ("no clear label" if any(names) else by_number)), []).extend(own)
    found = [Supernode(name, sorted(own, key=lambda at: -graph.influences[at])) for (_, name), own in members.items()]
    found.sort(key=lambda group: -graph.influences[group.members].sum())
    least = _LEAST_SHOWN_SHARE * graph.influences[chosen].sum()
    return [group for group in found[:_SUPERNODES] if graph.influences[group.members].sum() >= least]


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


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))


def _name(graph: Graph, nodes: list[Node]) -> str | None:
    """What the group says, or else its most typical label that can be relied on, if it has enough of those."""
    features = [graph.feature_of(node.layer, node.index or 0) for node in nodes]
    shares = np.array([node.influence for node in nodes]) + 1e-30
    shares /= shares.sum()
    said = str(graph.logits[0].label)
    is_last = nodes[0].position == len(graph.tokens) - 1
    if is_last and shares @ [bool(each and said in each.promotes) for each in features] > 0.5:
        return f'say "{said.strip() or said}"'

    has_label = np.array([bool(node.label) for node in nodes])
    is_reliable = has_label & np.array([bool(each and each.reliable is not False) for each in features])
    if shares @ is_reliable < _LEAST_NAMED_SHARE:
        return None
    words = _unit(_words_in_labels(nodes))
    token = graph.tokens[nodes[0].position].strip()
    is_about_token = np.array([f'"{token}"' in (node.label or "") for node in nodes])
    agreement = words @ words.T @ (shares * is_reliable) * (1 + 2 * is_about_token)
    return str(nodes[int(np.where(is_reliable, agreement, -1).argmax())].label)
