"""Rows of very unequal size: outliers, and the sources of a mixture."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from sae_pipeline.activations.storage.outliers import Spread
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.dictionary.training.sample import Sample
from testbed import tiny
from testbed.trainers import make_trainer, run

ROWS, DIRECTIONS = map(torch.from_numpy, tiny.planted_rows(65536, 64, 128, 4))


def with_outliers(kind):
    """0.3% of the rows, at 60 times the norm."""
    rows, random, centre = ROWS.clone(), torch.Generator().manual_seed(0), ROWS.mean(0)
    at, norm = torch.randperm(len(rows), generator=random)[: len(rows) * 3 // 1000], (ROWS - centre).norm(dim=1).mean()
    directions = {
        "scaled": rows[at] - centre,
        "alike": torch.randn(1, 64, generator=random),
        "random": torch.randn(len(at), 64, generator=random),
    }
    rows[at] = centre + 60 * norm * normalize(directions[kind])
    return rows, torch.zeros(len(rows), dtype=torch.bool).index_fill_(0, at, True)


@pytest.mark.parametrize(
    "kind", ["scaled", pytest.param("alike", marks=pytest.mark.slow), pytest.param("random", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_outliers_cost_no_architecture_its_features(architecture, kind):
    rows, is_outlier = with_outliers(kind)
    with torch.enable_grad():
        sae = run(make_trainer(rows, 512, 256, architecture=architecture, latents=256, k=4), rows).export()
    assert ((DIRECTIONS @ normalize(sae.W_dec).T).amax(1) > 0.9).float().mean() > 0.9
    assert sae.encode(rows[~is_outlier][:8192]).count_nonzero() / 8192 == pytest.approx(4, rel=0.1)
    if kind == "alike":  # as a model's are, and it cannot do without them
        assert (sae(rows[is_outlier]) - rows[is_outlier]).norm() < 0.35 * rows[is_outlier].norm()


def test_exactly_the_planted_rows_are_outliers():
    rows, is_outlier = with_outliers("random")
    assert torch.equal(Spread.of(rows).outliers(rows), is_outlier)


@pytest.mark.parametrize("factor", [0, 0.01])
def test_a_large_part_of_the_data_is_no_outlier(factor):
    rows = torch.cat([ROWS[:700] * factor, ROWS[700:1000]])
    assert not Spread.of(rows).outliers(rows).any()


def test_statistics_withstand_outliers_that_the_sample_missed():
    rows = torch.cat([ROWS, ROWS[:2] * 1000]).double()
    stats = Stats(rows.mean(0).numpy(), rows.var(0).numpy(), len(rows))
    typical = Sample.of_one_source(ROWS[:8192], stats, 64).typical(standardized=False)
    assert stats.variance.sum() > 10 * ROWS.var(0).sum()
    torch.testing.assert_close(typical.stats.variance, ROWS.var(0), rtol=0.2, atol=0)


@pytest.mark.parametrize("cure", [{}, {"balance": True}, {"standardize": True, "architecture": "batchtopk"}], ids=str)
def test_a_small_source_is_named_or_served(bench, caplog, cure):
    for name, seed, scale in (("large", 0, 1), ("small", 1, 0.1)):
        np.save(bench.root / f"{name}.npy", scale * (tiny.planted_rows(20000, 32, 32, seed=seed)[0] - 3))
    sae = {"data": {"x/large": 64, "x/small": 64}, "latents": 128, "k": 3, "rows": 128 * 800}
    sae["nested_dropout"] = 1 / 8  # which is hardest on the rare latents of the small source
    bench.settings = {
        "activations": {"x": {"arrays": {"large": "large.npy", "small": "small.npy"}}},
        "saes": {"s": sae | cure},
    }
    bench.build("evals")
    metrics = json.loads((bench.store / "evals/s/metrics.json").read_text())
    small, passed = metrics["sources"]["x/small"]["fvu"], bench.checks("evals/s")["sources_balanced"][0]
    assert metrics["outlier_fraction"] == 0
    assert passed == bool(cure) == ("x/small has 0.1 times the scale of x/large" not in caplog.text)
    if cure:
        assert small < 0.07
    else:
        assert small > 10 * metrics["fvu"]
        assert "x/small has 0.1 times the scale of x/large" in metrics["warnings"][0]
