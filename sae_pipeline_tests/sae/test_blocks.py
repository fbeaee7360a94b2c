"""Dictionaries as blocks, and the latent axes of their tensors."""

import numpy as np
import pytest
import torch
from torch import nn

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Sae, new_sae
from sae_pipeline.dictionary.latent_axes import only_latents, reorder
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.wiring import DecoderBlock, EncoderBlock, Wiring


def with_random_weights(kind, wiring, **settings):
    torch.manual_seed(0)
    sae = new_sae(kind, wiring, Training(**settings)).requires_grad_(False)
    for tensor in sae.parameters():
        tensor.normal_(std=0.3)
    return sae


@pytest.mark.parametrize(("layers", "width", "per_layer"), [(2, 3, 4), (3, 5, 5), (4, 2, 7)])
def test_a_triangle_of_blocks_is_a_cross_layer_transcoder(layers, width, per_layer):
    encoders = tuple(EncoderBlock(range(layer, layer + 1)) for layer in range(layers))
    decoders = tuple(DecoderBlock(layers + layer, range(layer + 1)) for layer in range(layers))
    wiring = Wiring((width,) * 2 * layers, encoders, decoders)
    sae = with_random_weights(BUILT_IN["relu"], wiring, architecture="relu", latents=per_layer, k=2)
    x = torch.randn(6, layers, width)

    encoder = sae.encoder.double().numpy().reshape(layers, per_layer, width)
    decoder = sae.W_dec.double().numpy().reshape(layers, per_layer, layers, width)
    pre = np.einsum("rld,lfd->rlf", x.double().numpy(), encoder) + sae.b_enc.numpy().reshape(layers, -1)
    codes = pre.clip(0)
    writes_to = np.triu(np.ones((layers, layers)))
    predicted = np.einsum("rlf,lfmd,lm->rmd", codes, decoder, writes_to) + sae.b_dec.numpy().reshape(layers, -1)

    np.testing.assert_allclose(sae.encode(x), codes.reshape(6, -1), atol=1e-5)
    np.testing.assert_allclose(sae(x), predicted, atol=1e-5)


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_reordering_changes_only_the_latents_numbers(name):
    """The width equals the number of latents, so that no axis can be told by its size."""
    sae = with_random_weights(BUILT_IN[name], Wiring.transcoder(8, 8), architecture=name, latents=8, k=2)
    assert sae.state_dict().keys() <= sae.latent_axes.keys()
    x = torch.randn(20, 8)
    codes = sae.encode(x)
    output = sae(x)
    order = torch.randperm(8)
    reorder(sae, order)
    assert codes.any()
    torch.testing.assert_close(sae.encode(x), codes[:, order])
    torch.testing.assert_close(sae(x), output)


class Undeclared(Sae):
    """A user's class, which declares no axes."""

    def __init__(self, width, config):
        super().__init__(width, config)
        self.gains = nn.Parameter(torch.ones(width, self.latents))
        self.shared = nn.Parameter(torch.ones(width))

    def activate(self, pre):
        return pre.relu() * (self.shared @ self.gains)


def test_the_axes_of_a_users_tensors_are_found():
    sae = with_random_weights(Undeclared, Wiring.sae(8), latents=8, k=2)
    x = torch.randn(20, 8)
    codes = sae.encode(x)
    picked = torch.tensor([6, 1, 3])
    torch.testing.assert_close(only_latents(sae, picked).encode(x), codes[:, picked])
    order = torch.randperm(8)
    reorder(sae, order)
    torch.testing.assert_close(sae.encode(x), codes[:, order])
