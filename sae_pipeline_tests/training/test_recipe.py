import itertools

import pytest

from sae_pipeline.config.saes import Training, default_batch_size, default_rows
from sae_pipeline.dictionary.training.recipe import Recipe


def rates(steps, **settings):
    recipe = Recipe.of(Training(lr=1, **settings), 64, steps * 8, 8)
    return [recipe.rate(step) for step in range(steps + 3)]


def test_constant_then_linear():
    assert rates(10, warmup_fraction=0, decay_fraction=0.4) == [1] * 7 + [0.75, 0.5, 0.25, 0, 0, 0]


def test_warm_up_then_cosine():
    expected = [0.1, 0.55, 1, 0.775, 0.325, 0.1, 0.1, 0.1]
    assert rates(5, schedule="cosine", warmup_fraction=0.4) == pytest.approx(expected)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_every_step_of_a_short_run_learns_and_none_passes_the_peak(schedule):
    for steps, warmup, decay in itertools.product(range(1, 8), (None, 0, 0.5, 1), (None, 0, 1)):
        found = rates(steps, schedule=schedule, warmup_fraction=warmup, decay_fraction=decay)
        assert min(found[:steps]) > 0
        assert 0 <= min(found) <= max(found) <= 1


def test_defaults_follow_the_run():
    short, long, wide = (Recipe.of(Training(), *run, 1024) for run in ((768, 500_000), (768, 10**9), (4096, 500_000)))
    assert long.lr < short.lr > wide.lr
    assert 0 < short.warmup_steps < long.warmup_steps <= 1000
    assert short.dead_steps < short.steps / 10
    assert short.dead_steps < long.dead_steps <= 10_000


def test_little_data_gets_more_epochs_and_smaller_batches():
    assert [default_rows(Training(), rows) for rows in (1000, 500_000, 10**8)] == [8000, 1 << 20, 10**8]
    assert default_rows(Training(epochs=1.5), 1000) == 1500
    assert [default_batch_size(rows) for rows in (1, 40_000, 10**8)] == [32, 128, 1024]
