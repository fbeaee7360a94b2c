"""Caps, moments and normalization, against NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae_pipeline.activations.storage.moments import Moments
from sae_pipeline.activations.storage.rows import as_stored, to_float32, to_storage
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.datasets.caps import capped_counts
from sae_pipeline.engine.store import units

UNITS = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 40)), min_size=1, max_size=20)


@settings(deadline=None, database=None)
@given(UNITS, st.integers(2, 400), st.integers(0, 100), st.integers(1, 200), st.floats(0, 0.9))
def test_the_cap_is_met_exactly_by_a_prefix_of_each_split(entries, cap, more, val_cap, share):
    table = np.zeros(len(entries), units.UNIT)
    table["split"], sizes = np.array(entries).T
    held = table["split"] == units.VAL
    counts, raised, uncapped = (
        capped_counts(table, sizes.__getitem__, most, val_cap, share) for most in (cap, cap + more, None)
    )
    available = sizes[~held].sum() + min(sizes[held].sum(), val_cap)
    assert (counts.sum(), uncapped.sum()) == (min(cap, available), available)
    assert counts[held].sum() <= val_cap
    assert counts[~held].any() == sizes[~held].any()
    for split in (held, ~held):
        np.testing.assert_array_equal(counts[split].cumsum(), np.minimum(sizes[split].cumsum(), counts[split].sum()))
    assert (counts <= raised).all(), "raising the cap takes nothing away"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_merged_moments_equal_numpys_from_subnormals_to_a_large_mean(dtype):
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.normal([0, 0, -30000, 1], [1e-6, 1, 100, 0], (500, 4))).to(getattr(torch, dtype))
    merged = Moments.merge(map(Moments.of, np.split(to_storage(x, dtype, "rows"), [1, 7, 300])))
    np.testing.assert_allclose(merged.mean, x.double().numpy().mean(0), rtol=1e-11)
    np.testing.assert_allclose(merged.variance, x.double().numpy().var(0), rtol=1e-11)


@pytest.mark.parametrize(("centre", "target", "norm"), [(None, None, 8**0.5), (False, 2, 2), (True, 0, None)])
def test_normalization_reaches_its_norm_and_inverts(centre, target, norm):
    x = np.random.default_rng(0).normal(3, 5, (400, 8))
    stats, rows = Stats(x.mean(0), x.var(0), len(x)), torch.tensor(x).float()
    normalized = stats.normalize(rows, centre, target)
    assert normalized.square().sum(1).mean().sqrt() == pytest.approx(norm or x.var(0).sum() ** 0.5, rel=1e-5)
    assert (normalized.mean(0).abs().max() < 1e-5) == (centre is not False)
    torch.testing.assert_close(stats.denormalize(normalized, centre, target), torch.tensor(x).float())
    assert torch.equal(rows, torch.tensor(x).float())


def test_a_mixtures_statistics_are_those_of_its_batches():
    one, other = np.random.default_rng(0).normal([[[0]], [[9]]], [[[1]], [[3]]], (2, 50, 4))
    mixed = Stats.mix([Stats(x.mean(0), x.var(0), 50) for x in (one, other)], [96, 32])
    batch = np.concatenate([one, one, one, other])
    np.testing.assert_allclose(np.stack([mixed.mean, mixed.variance]), [batch.mean(0), batch.var(0)], rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_stored_value_widens_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    np.testing.assert_array_equal(to_float32(as_stored(values)), values.float().numpy())
