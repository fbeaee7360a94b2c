"""The edges into any target: its gradient in the frozen model, times what each source writes.

The sources are numbered as the features, then an error for each layer and position, then the token embeddings.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sae_pipeline.analysis.circuits.frozen import FrozenNorm, FrozenPass, times
from sae_pipeline.analysis.circuits.transcoders import Transcoders


class ActiveFeatures(NamedTuple):
    """Sorted by position, and then by layer."""

    positions: Tensor
    layers: Tensor
    indexes: Tensor
    activations: Tensor


class Incoming(NamedTuple):
    """For some targets."""

    edges: Tensor
    """[targets, sources]"""
    biases: Tensor
    """What the model's and the transcoders' biases add, with the first position's MLPs and any position embedding."""
    pre_activations: Tensor
    """As the real model gives them."""


class _Mlp(NamedTuple):
    """One layer's, as the transcoders stand in for it."""

    rows: Tensor
    """Each active feature's row in the table of directions."""
    writers: list[tuple[int, int, int]]
    """Each position that has features which write here, with where those start and end."""
    errors: Tensor
    constant: Tensor
    """These two are [positions, width]."""
    skip_transposed: Tensor | None
    """For the residual stream, before the norm's scale."""


class Edges:
    def __init__(self, frozen: FrozenPass, transcoders: Transcoders) -> None:
        self._frozen = frozen
        self._transcoders = transcoders
        self.positions = len(frozen.embeddings)
        self.features = _active_features(transcoders.codes([block.read for block in frozen.blocks]))
        self.first_error = len(self.features.indexes)
        self.first_embedding = self.first_error + transcoders.layers * self.positions
        self.sources = self.first_embedding + self.positions
        places = self.features.positions * transcoders.layers + self.features.layers
        every_place = torch.arange(self.positions * transcoders.layers + 1, device=places.device)
        self._starts: list[int] = torch.searchsorted(places, every_place).tolist()
        self._mlps = [self._mlp(layer) for layer in range(transcoders.layers)]

    def _mlp(self, layer: int) -> _Mlp:
        transcoders = self._transcoders
        block = self._frozen.blocks[layer]
        weights = transcoders.weights(layer)
        rows = transcoders.rows(layer, self.features.layers, self.features.indexes)
        directions = transcoders.directions(layer)
        errors = block.written - weights.b_dec
        constant = weights.b_dec.repeat(self.positions, 1)
        skip_transposed = None
        if weights.skip is not None:
            errors -= block.read @ weights.skip.T
            constant += weights.skip @ block.before_transcoder.bias
            skip_transposed = block.before_transcoder.pull_back(weights.skip).T.contiguous()
        writers = []
        for position in range(self.positions):
            start = self._starts[position * transcoders.layers + transcoders.first_writer(layer)]
            end = self._starts[position * transcoders.layers + layer + 1]
            if start < end:
                writers.append((position, start, end))
                errors[position] -= self.features.activations[start:end] @ directions[rows[start:end]]
        # The first position is the same in every prompt, and unlike any that the transcoders were trained on.
        constant[0] += errors[0]
        errors[0] = 0
        return _Mlp(rows, writers, errors, constant, skip_transposed)

    def into_logits(self, readers: Tensor, biases: Tensor) -> Incoming:
        """`readers` are [logits, width], for the last hidden state."""
        frozen = self._frozen
        positions = torch.full((len(readers),), self.positions - 1, device=readers.device)
        gradient = _spread(_before_norm(frozen.final_norm, readers, positions), positions)
        edges, constants = self._descend(gradient, len(frozen.blocks))
        return Incoming(
            edges, biases + constants + readers @ frozen.final_norm.bias, readers @ frozen.last_state + biases
        )

    def direct_effects(self, reader: Tensor) -> Tensor:
        """[sources]: as the edges into that logit, but with the final norm's scale free to respond.

        What only lengthens the last hidden state is then divided out again, as it is in the real model.
        """
        frozen = self._frozen
        last = torch.tensor([self.positions - 1], device=reader.device)
        gradient = _before_norm(frozen.final_norm, reader[None], last)
        gradient -= gradient @ frozen.last_normalized / len(reader) * frozen.last_normalized
        return self._descend(_spread(gradient, last), len(frozen.blocks))[0][0]

    def into_features(self, numbers: Tensor) -> Incoming:
        """They must all be of one layer."""
        layer = int(self.features.layers[numbers[0]])
        positions = self.features.positions[numbers]
        block = self._frozen.blocks[layer]
        weights = self._transcoders.weights(layer)
        readers = weights.encoder[self.features.indexes[numbers]]
        b_enc = weights.b_enc[self.features.indexes[numbers]]
        biases = b_enc + readers @ block.before_transcoder.bias
        at_target = _before_norm(block.before_transcoder, readers, positions)
        gradient = _spread(at_target, positions)
        if not self._frozen.runs_mlp_beside_attention:
            biases += (at_target * block.attention.constant[positions]).sum(1)
            gradient += block.attention.backward_from(positions, at_target, len(gradient))
        edges, constants = self._descend(gradient, layer)
        return Incoming(edges, biases + constants, (readers * block.read[positions]).sum(1) + b_enc)

    def _descend(self, gradient: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """From the gradient by the input of block `top`, to the edges and the sum of the biases below."""
        frozen = self._frozen
        positions, targets, _ = gradient.shape
        edges = gradient.new_zeros((self.sources, targets))
        constants = gradient.new_zeros(targets)
        for layer in reversed(range(top)):
            block = frozen.blocks[layer]
            mlp = self._mlps[layer]
            directions = self._transcoders.directions(layer)
            for position, start, end in mlp.writers:
                if position < positions:
                    edges[start:end].addmm_(directions.index_select(0, mlp.rows[start:end]), gradient[position].T)
            first = self.first_error + layer * self.positions
            edges[first : first + positions] = _dots(gradient, mlp.errors)
            constants += _dots(gradient, mlp.constant).sum(0)

            by_attention_output = gradient
            if mlp.skip_transposed is not None:
                scale = block.before_transcoder.scale[:positions, None, None]
                gradient = torch.addcdiv(gradient, times(gradient, mlp.skip_transposed), scale)
            if not frozen.runs_mlp_beside_attention:
                by_attention_output = gradient
            constants += _dots(by_attention_output, block.attention.constant).sum(0)
            gradient = block.attention.backward(by_attention_output).add_(gradient)
        edges[self.first_embedding : self.first_embedding + positions] = _dots(gradient, frozen.embeddings)
        constants += _dots(gradient, frozen.position_embeddings).sum(0)
        edges[: self.first_error] *= self.features.activations[:, None]
        return edges.T, constants


def _active_features(codes: list[Tensor]) -> ActiveFeatures:
    """Apart from the first position's."""
    parts = []
    for layer, own in enumerate(codes):
        positions, indexes = own[1:].nonzero(as_tuple=True)
        parts.append((positions + 1, torch.full_like(indexes, layer), indexes, own[positions + 1, indexes]))
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    order = columns[0].argsort(stable=True)
    return ActiveFeatures(*(column[order] for column in columns))


def _before_norm(norm: FrozenNorm, readers: Tensor, positions: Tensor) -> Tensor:
    return norm.pull_back(readers) / norm.scale[positions, None]


def _spread(at_target: Tensor, positions: Tensor) -> Tensor:
    """A gradient that has each target's vector at its own position."""
    gradient = at_target.new_zeros((int(positions.max()) + 1, *at_target.shape))
    gradient[positions, torch.arange(len(positions), device=positions.device)] = at_target
    return gradient


def _dots(gradient: Tensor, vectors: Tensor) -> Tensor:
    """[positions, targets], with one vector for each position."""
    return torch.bmm(vectors[: len(gradient), None], gradient.transpose(1, 2))[:, 0]
