import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.training.frequency_order import kept_prefixes
from sae_pipeline.dictionary.training.recipe import Recipe
from testbed.trainers import make_trainer, run


def hierarchy(rows=32768):
    """Four common parents, each with eight children that fire only beside it."""
    random = torch.Generator().manual_seed(0)
    directions = torch.linalg.qr(torch.randn(48, 36, generator=random)).Q.T
    parents = torch.rand(rows, 4, generator=random) < 0.4
    children = parents[..., None] & (torch.randint(10, (rows, 4, 1), generator=random) == torch.arange(8))
    fires = torch.cat([parents, children.flatten(1)], 1)
    return fires * (1 + 0.1 * torch.randn(fires.shape, generator=random)) @ directions, directions


ROWS, DIRECTIONS = hierarchy()


@given(st.integers(1, 2000), st.integers(2, 100_000), st.floats(0, 0.99))
@settings(derandomize=True, max_examples=60, deadline=None)
def test_the_asked_share_of_rows_keeps_a_short_prefix(rows, latents, share):
    prefixes = kept_prefixes(rows, latents, share)
    short = prefixes[prefixes < latents]
    assert len(short) == int(rows * share)
    assert ((short >= latents / 32) & (short <= (latents + 1) // 2)).all()


@pytest.mark.parametrize(
    ("plain", "nested"),
    [
        ({}, {"nested_dropout": 1 / 8}),
        ({"architecture": "batchtopk", "nested_dropout": 0}, {"architecture": "matryoshka"}),
    ],
    ids=["topk", "matryoshka"],
)
def test_children_absorb_less_of_their_parents(plain, nested):
    def purity(settings):
        sae = run(make_trainer(ROWS, 600, 256, latents=64, k=3, **settings), ROWS).export()
        return (DIRECTIONS[4:] @ normalize(sae.W_dec.data).T).amax(1).mean()

    assert purity(nested) > purity(plain) + 0.03


@torch.no_grad()
def test_a_matryoshka_checkpoint_has_the_commonest_first_and_names_its_groups():
    with torch.enable_grad():
        trainer = run(make_trainer(ROWS, 300, 256, architecture="matryoshka", latents=64), ROWS)
    sae = trainer.export()
    density = (sae.encode(ROWS) != 0).float().mean(0)
    assert density[:4].min() > density[8:].max()
    assert type(sae)(sae.width, sae.config).prefixes.tolist() == trainer.sae.prefixes.tolist() == [1, 3, 8, 20, 40, 64]
    assert (sae(ROWS) - ROWS).square().sum() < 0.2 * (ROWS - ROWS.mean(0)).square().sum()


def test_k_falls_in_a_few_stairs_and_ends_at_k():
    recipe = Recipe.of(Training(architecture="matryoshka", k_start=3), 64, 8000, 8)
    multiples = [recipe.k_multiple(step) for step in range(recipe.steps)]
    assert multiples == sorted(multiples, reverse=True)
    assert (multiples[0], set(multiples[800:]), len(set(multiples))) == (3, {1}, 9)
