"""An attribution graph as plain data, with its scores and its pruning."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from sae_pipeline.analysis.circuits.influence import along_all_paths, input_shares, largest_holding, targets_of
from sae_pipeline.errors import ConfigError


@dataclass(frozen=True)
class Node:
    kind: Literal["embedding", "error", "feature", "logit"]
    layer: int
    """-1 for an embedding, and the number of layers for a logit."""
    position: int
    index: int | None = None
    """A feature's within its layer, or the token id of an embedding or a logit."""
    label: str | None = None
    activation: float | None = None
    """A feature's code, or a logit's probability."""
    pre_activation: float | None = None
    """What its incoming edges and its `bias` add up to. For a logit, that is less the mean logit."""
    bias: float | None = None
    influence: float = 0.0
    """Its share of the logits' input, by every path."""
    direct_effect: float = 0.0
    """A feature's edge into the first logit, less what the final norm takes back by rescaling."""
    prompts: int = 1
    """In how many of the prompts' graphs the feature is."""


class Ablation(NamedTuple):
    """The change in the first logit when one feature is removed."""

    layer: int
    position: int
    feature: int
    predicted: float
    measured: float


@dataclass(frozen=True)
class PromptScores:
    """Of one of several prompts."""

    prompt: str
    token: str
    replacement: float
    completeness: float
    faithfulness: float | None
    probability: float
    without_shared: float
    """The token's probability in the real model, once the shared features are removed."""


@dataclass(frozen=True)
class Graph:
    """Its scores are those of the whole graph, and pruning leaves them as they are."""

    model: str
    prompt: str
    tokens: list[str]
    token_ids: list[int] = field(repr=False)
    layers: int = field(repr=False)
    nodes: list[Node] = field(repr=False)
    matrix: csr_array = field(repr=False)
    """[target, source]: the edges' weights."""
    active_features: int = field(repr=False)
    traced_features: int = field(repr=False)
    replacement: float = 0.0
    """The share of the influence that starts at the tokens, and not at the errors."""
    completeness: float = 0.0
    """The share of the nodes' input that is not from errors, with each node weighed by its influence."""
    faithfulness: float | None = None
    """The rank correlation of the `ablations`' predicted and measured effects. None with too few features."""
    total_influence: float = field(default=0.0, repr=False)
    ablations: list[Ablation] = field(default_factory=list, repr=False)
    by_prompt: list[PromptScores] = field(default_factory=list, repr=False)
    """Empty, unless it is the circuit that several prompts share."""
    feature_of: Callable[[int, int], Any] = field(default=lambda layer, index: None, repr=False)
    """Gives a feature by its layer and index, as `open_features` does, or None if the features are not built."""

    @cached_property
    def edges(self) -> "np.recarray[Any, Any]":
        """With the fields `source`, `target` and `weight`. The first two are places in `nodes`."""
        columns = [self.matrix.indices, targets_of(self.matrix), self.matrix.data]
        return np.rec.fromarrays(columns, dtype=[("source", "i4"), ("target", "i4"), ("weight", "f4")])

    def ids(self) -> list[str]:
        """A name for each node, as `graph.json` has it."""
        layers = {"embedding": "E", "logit": str(self.layers + 1)}
        return [
            f"{layers.get(node.kind, node.layer)}_{-1 if node.index is None else node.index}_{node.position}"
            for node in self.nodes
        ]

    @property
    def logits(self) -> list[Node]:
        """The likeliest first."""
        return [node for node in self.nodes if node.kind == "logit"]

    def are(self, *kinds: str) -> np.ndarray:
        """A mask of the nodes of those kinds."""
        return np.array([node.kind in kinds for node in self.nodes])

    @cached_property
    def logit_weights(self) -> np.ndarray:
        """By node: the logits' probabilities, scaled to sum to one."""
        weights = np.array([(node.activation or 0) + 1e-30 if node.kind == "logit" else 0 for node in self.nodes])
        return np.asarray(weights / weights.sum(), np.float32)

    @cached_property
    def influences(self) -> np.ndarray:
        return np.array([node.influence for node in self.nodes])

    def cumulative_influences(self) -> np.ndarray:
        """By node: the share of the whole graph's influence that it and all the more influential nodes hold."""
        order = np.argsort(-self.influences, kind="stable")
        cumulative = np.empty(len(order))
        cumulative[order] = np.cumsum(self.influences[order]) / self.total_influence
        return cumulative

    def scored(self) -> Self:
        """With each node's influence, and the two scores that follow from them."""
        shares = input_shares(self.matrix)
        influences = along_all_paths(self.logit_weights, shares).astype(float)
        from_tokens = influences[self.are("embedding")].sum()
        from_errors = influences[self.are("error")].sum()
        weights = influences + self.logit_weights
        explained = 1 - shares @ self.are("error").astype(np.float32)
        return replace(
            self,
            nodes=[replace(node, influence=each) for node, each in zip(self.nodes, influences.tolist(), strict=True)],
            total_influence=float(influences.sum()),
            replacement=float(from_tokens / (from_tokens + from_errors)),
            completeness=float(explained @ weights / weights.sum()),
        )

    def effects(self) -> np.ndarray:
        """By node: how much a feature adds to the first logit, if every feature that it feeds passes that on."""
        activations = np.array([node.activation if node.kind == "feature" else 1 for node in self.nodes], np.float32)
        relative = self.matrix.data / activations[targets_of(self.matrix)]
        direct = np.array([node.direct_effect for node in self.nodes], np.float32)
        passed_on = csr_array((relative, self.matrix.indices, self.matrix.indptr), self.matrix.shape)
        return np.asarray(direct + along_all_paths(direct, passed_on))

    def prune(self, nodes: float = 0.8, edges: float = 0.98) -> Self:
        """Keeps the nodes with that share of the whole graph's influence, and the edges with that share of the rest."""
        if not (0 < nodes <= 1 and 0 < edges <= 1):
            raise ConfigError("prune() takes shares above 0 and up to 1, as in prune(nodes=0.8, edges=0.98).")
        graph = self.only(largest_holding(self.influences, nodes, self.total_influence))
        matrix = graph.matrix.copy()
        matrix.data[~largest_holding(graph.edge_influences(), edges)] = 0
        matrix.eliminate_zeros()
        graph = replace(graph, matrix=matrix)
        while True:
            feeds = np.bincount(graph.matrix.indices, minlength=len(graph.nodes)) > 0
            is_fed = np.diff(graph.matrix.indptr) > 0
            connected = graph.only(feeds & (is_fed | graph.are("error")))
            if len(connected.nodes) == len(graph.nodes):
                return graph
            graph = connected

    def edge_influences(self) -> np.ndarray:
        """In the order of `edges`: each one's share of its target's input, times the target's influence."""
        shares = input_shares(self.matrix)
        weights = along_all_paths(self.logit_weights, shares) + self.logit_weights
        return np.asarray(shares.data * weights[targets_of(shares)])

    def only(self, mask: np.ndarray) -> Self:
        """The graph among those nodes, the tokens and the logits."""
        kept = np.flatnonzero(mask | self.are("embedding", "logit"))
        return replace(self, nodes=[self.nodes[at] for at in kept], matrix=self.matrix[kept][:, kept])
