"""Tracing back from the logits, through the features that bear on them most."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csr_array
from torch import Tensor

from sae_pipeline.analysis.circuits.edges import Edges, Incoming
from sae_pipeline.analysis.circuits.graph import Node
from sae_pipeline.analysis.circuits.influence import input_shares
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError

MOST_FEATURES = 7500
MOST_EDGES_PER_NODE = 4096
_FEATURES_PER_ROUND = 1024
_MOST_TARGETS_AT_ONCE = 32
"""A batch reaches as far as its last target, so a larger one wastes more on the others."""
_GRADIENT_ROWS = 16384
"""Positions times targets, in one backward pass."""
_TOLERANCE = 1e-3
"""Of the sizes of all that a node adds up."""


class Attribution:
    """Each traced target has a row of `_matrix`, with the logits first."""

    def __init__(self, edges: Edges, readers: tuple[Tensor, Tensor], probabilities: np.ndarray, model: str) -> None:
        """`readers` are the logits' vectors and biases."""
        self._edges = edges
        self._model = model
        self._probabilities = probabilities
        self._traced = np.zeros(0, np.int64)
        """The features' numbers among the sources, in the order of their rows."""
        self._biases: list[float] = []
        self._pre_activations: list[float] = []
        self._matrix = self._checked_rows(edges.into_logits(*readers))
        self._direct_effects = edges.direct_effects(readers[0][0]).cpu().numpy()

    def trace_features(self, runtime: Runtime) -> None:
        """All of them if they are few. Otherwise in rounds, each of those with the most influence so far."""
        active = self._edges.first_error
        wanted = min(active, MOST_FEATURES)
        progress = Progress(runtime.log, "Tracing", wanted, "features")
        while len(self._traced) < wanted:
            if wanted == active:
                chosen = np.arange(active)
            else:
                influences = self._influences_so_far()[:active]
                influences[self._traced] = -1
                count = min(_FEATURES_PER_ROUND, wanted - len(self._traced))
                chosen = np.sort(np.argsort(-influences, kind="stable")[:count])
            rows = [self._matrix]
            for batch in self._batches(chosen):
                rows.append(self._checked_rows(self._edges.into_features(batch)))
                self._traced = np.concatenate([self._traced, batch.cpu().numpy()])
                progress.advance(len(batch))
            self._matrix = sparse.vstack(rows, format="csr")

    def _batches(self, chosen: np.ndarray) -> Iterator[Tensor]:
        """Each has one layer and nearby positions, since nothing above or after a target bears on it."""
        features = self._edges.features
        numbers = torch.from_numpy(chosen).to(features.layers.device)
        for layer in features.layers[numbers].unique():
            own = numbers[features.layers[numbers] == layer]
            while len(own):
                size = min(max(_GRADIENT_ROWS // (int(features.positions[own[-1]]) + 1), 1), _MOST_TARGETS_AT_ONCE)
                yield own[-size:]
                own = own[:-size]

    def _influences_so_far(self) -> np.ndarray:
        shares = input_shares(self._matrix)
        total = np.zeros(self._edges.sources, np.float32)
        by_row = np.concatenate([self._probabilities, np.zeros(len(self._traced), np.float32)])
        while by_row.any():
            reached = by_row @ shares
            total += reached
            by_row = np.concatenate([0 * self._probabilities, reached[self._traced]])
        return total

    def _checked_rows(self, incoming: Incoming) -> csr_array:
        """The largest edges of each target, once all of them are seen to add up."""
        edges = incoming.edges.contiguous()
        sizes = edges.abs()
        gaps = (edges.sum(1) + incoming.biases - incoming.pre_activations).abs()
        if not (gaps <= _TOLERANCE * (sizes.sum(1) + incoming.biases.abs()) + 1e-6).all():
            raise ConfigError(
                f"{self._model} cannot be made linear exactly: a node's edges miss its pre-activation by "
                f"{float(gaps.max()):.2g}. Trace the plain model in eval mode, without adapters, hooks or quantization."
            )
        self._biases += incoming.biases.tolist()
        self._pre_activations += incoming.pre_activations.tolist()
        dense = edges.cpu().numpy()
        magnitudes = sizes.cpu().numpy()
        columns = [_largest(row) for row in magnitudes]
        weights = np.concatenate([row[own] for row, own in zip(dense, columns, strict=True)])
        ends = np.cumsum([0, *map(len, columns)], dtype=np.int32)
        return csr_array((weights, np.concatenate(columns), ends), dense.shape)

    def nodes_and_matrix(
        self, token_ids: list[int], tokens: list[str], logits: dict[int, str], labels: list[list[str | None]]
    ) -> tuple[list[Node], csr_array]:
        """The embeddings, the errors, the traced features by layer, and the logits. `labels` are by layer and index."""
        edges = self._edges
        positions = edges.positions
        layers = len(labels)
        nodes = [Node("embedding", -1, at, token_ids[at], tokens[at]) for at in range(positions)]
        columns = list(range(edges.first_embedding, edges.sources))
        for layer in range(layers):
            nodes += [Node("error", layer, at) for at in range(1, positions)]
            columns += [edges.first_error + layer * positions + at for at in range(1, positions)]
        without_edges = len(nodes)

        position, in_layer, index, activation = (column.cpu().numpy()[self._traced] for column in edges.features)
        order = np.lexsort((index, position, in_layer))
        rows = [*(order + len(logits)).tolist(), *range(len(logits))]
        columns += self._traced[order].tolist()
        direct = self._direct_effects[self._traced]
        found = zip(*(each[order].tolist() for each in (in_layer, position, index, activation, direct)), strict=True)
        for row, (layer, at, number, code, effect) in zip(rows, found, strict=False):
            sums = (self._pre_activations[row], self._biases[row])
            nodes.append(Node("feature", layer, at, number, labels[layer][number], code, *sums, direct_effect=effect))
        for row, (token_id, token) in enumerate(logits.items()):
            sums = (self._pre_activations[row], self._biases[row])
            nodes.append(Node("logit", layers, positions - 1, token_id, token, float(self._probabilities[row]), *sums))

        kept = self._matrix[:, columns][rows]
        ends = np.concatenate([np.zeros(without_edges, kept.indptr.dtype), kept.indptr])
        return nodes, csr_array((kept.data, kept.indices, ends), (len(nodes), len(nodes)))


def _largest(sizes: np.ndarray) -> np.ndarray:
    """The columns of the largest that are not zero, in order."""
    columns = np.flatnonzero(sizes)
    if len(columns) > MOST_EDGES_PER_NODE:
        columns = np.sort(columns[np.argpartition(sizes[columns], -MOST_EDGES_PER_NODE)[-MOST_EDGES_PER_NODE:]])
    return columns.astype(np.int32)
