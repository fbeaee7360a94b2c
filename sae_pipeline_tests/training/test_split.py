"""A dictionary that is split by latents, against the same one on a single rank."""

import copy

import numpy as np
import pytest
import torch

from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.ranks import ALONE
from sae_pipeline.dictionary.shared_top import shared_top
from sae_pipeline.dictionary.split import Split
from sae_pipeline.dictionary.training.frequency_order import FrequencyOrder
from sae_pipeline.dictionary.training.job import Update
from sae_pipeline.dictionary.training.warm_start import Usage, WarmStart
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.errors import ConfigError
from testbed import tiny
from testbed.threaded_ranks import on_ranks
from testbed.trainers import make_trainer, run

ROWS = torch.from_numpy(tiny.planted_rows(4096, features=256, active=6)[0]).float()
WIDTH = ROWS.shape[1]
PAIRED = torch.cat([ROWS, ROWS.roll(1, 1).tanh()], 1)
LAYERED = torch.cat([ROWS, ROWS.flip(1), ROWS.roll(1, 1).tanh(), ROWS.roll(2, 1).tanh()], 1)
WITH_OUTLIERS = torch.where(torch.arange(len(ROWS))[:, None] % 200 == 0, ROWS + 300, ROWS)
CASES = {name: (ROWS, {"architecture": name}) for name in ARCHITECTURES} | {
    "dead latents": (ROWS, {"architecture": "batchtopk", "latents": 1022, "dead_window": 256}),
    "clipped and accumulated": (ROWS, {"clip": 0.01, "accumulate": 2}),
    "nested dropout": (ROWS, {"nested_dropout": 1 / 8}),
    "outliers": (WITH_OUTLIERS, {"architecture": "batchtopk"}),
    "transcoder": (PAIRED, {"wiring": Wiring.transcoder(WIDTH, WIDTH), "skip": True}),
    "crosscoder": (PAIRED, {"wiring": Wiring.crosscoder((WIDTH, WIDTH)), "architecture": "batchtopk"}),
    "cross-layer": (
        LAYERED,
        {"wiring": Wiring.cross_layer(2, WIDTH), "architecture": "batchtopk", "skip": True, "dead_window": 128},
    ),
}


def assert_parts_match_the_whole(rows, settings, count, scratch):
    def train(holders):
        own = {"latents": 190, "k": 4, "precision": "float32"} | copy.deepcopy(settings)
        trainer = run(make_trainer(rows, 50, holders=holders, **own), rows)
        return trainer.metrics(), trainer.reborn_latents(), trainer.export(scratch)

    metrics, reborn, whole = train(ALONE)
    first, *others = on_ranks(count, train)
    assert first[0] == pytest.approx(metrics, rel=1e-4)
    assert first[1] == reborn
    torch.testing.assert_close(first[2].state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-3)
    assert all(other == (*first[:2], None) for other in others)
    return metrics, reborn


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("case", CASES)
def test_parts_match_one_rank_after_50_steps(case, count, tmp_path):
    metrics, _ = assert_parts_match_the_whole(*CASES[case], count, tmp_path)
    assert metrics["dead_fraction"] > 0 or case != "dead latents"
    assert not list(tmp_path.iterdir())


def test_parts_grow_from_a_smaller_dictionary_as_one_rank_does(tmp_path):
    earlier = run(make_trainer(ROWS, 20, latents=70, k=4), ROWS).export().requires_grad_(False)
    start = WarmStart.from_other(earlier, Training(latents=190), Wiring.sae(WIDTH), ROWS)
    assert_parts_match_the_whole(ROWS, {"start": start}, 4, tmp_path)


def test_parts_continue_and_restart_latents_as_one_rank_does(tmp_path):
    earlier = run(make_trainer(ROWS, 100, latents=190, k=4), ROWS).export().requires_grad_(False)
    new = 3 * ROWS[:1024].flip(1)
    rows = torch.cat([ROWS, new])[np.random.default_rng(0).permutation(len(ROWS) + len(new))]
    update = Update(number=1, new={}, seen={})
    start = WarmStart.from_own(earlier, Usage.of(earlier, rows), new, 0.2, None, 1 << 30, update)
    assert len(assert_parts_match_the_whole(rows, {"start": start}, 4, tmp_path)[1]) > 4


@pytest.mark.parametrize("seed", range(20))
def test_the_shared_top_is_that_of_all_the_values(seed):
    random = np.random.default_rng(seed)
    # Few distinct values make ties, and unequal scales put most of the top on one rank.
    parts = [random.integers(0, random.choice([3, 40, 900]), (3, random.integers(0, 200))) for _ in range(4)]
    everyone = np.concatenate(parts, 1)
    count = int(random.integers(1, everyone.shape[1]))
    tops = on_ranks(4, lambda ranks: shared_top(torch.from_numpy(parts[ranks.number]).float(), count, ranks))
    is_kept = np.concatenate([top.is_kept for top in tops], 1)
    wanted = np.sort(everyone)[:, -count:]
    assert np.array_equal(np.sort(everyone[is_kept].reshape(3, count)), wanted)
    assert all(np.array_equal(top.smallest, wanted[:, :1]) for top in tops)


@pytest.mark.parametrize("seed", range(10))
def test_a_parts_frequency_ranks_fall_on_the_same_side_of_every_cut(seed):
    random = np.random.default_rng(seed)
    latents = int(random.integers(20, 300))
    frequencies = random.integers(0, 12, latents) / 7
    cuts = torch.from_numpy(random.integers(1, latents + 1, 9))

    def ranked(ranks):
        order = FrequencyOrder(Split(latents, ranks), cuts, "cpu")
        order.start_at(torch.from_numpy(frequencies).float(), ALONE)
        order.sort()
        return order.rank

    exact = torch.from_numpy(np.argsort(np.argsort(-frequencies, kind="stable")))
    assert torch.equal(torch.cat(on_ranks(3, ranked))[:, None] < cuts, exact[:, None] < cuts)


@pytest.mark.parametrize("case", ["nested dropout", "matryoshka", "jumprelu", "cross-layer"])
def test_the_bytes_of_a_step_do_not_grow_with_the_latents(case):
    rows, settings = CASES[case]

    def sent(latents):
        def train(ranks):
            own = settings | {"latents": latents, "k": 4, "dead_window": 1 << 30}
            trainer = make_trainer(rows, 12, holders=ranks, **own)
            before = ranks.bytes_sent
            run(trainer, rows)
            return ranks.bytes_sent - before

        return on_ranks(4, train)[0]

    # The prefixes of nested dropout are the same in number from this size on.
    assert sent(16384) <= 1.01 * sent(2048)


def test_a_class_of_ones_own_cannot_be_split(array_bench):
    array_bench.settings["saes"]["s"] |= {"architecture": "mine:Shrink", "split": "latents"}
    with pytest.raises(ConfigError, match="`split` needs a built-in architecture"):
        array_bench.write()


def test_plan_says_that_a_dictionary_is_split_since_it_does_not_fit(array_bench, command):
    array_bench.settings["compute"] = {"device_memory_gb": 2}
    array_bench.settings["saes"]["s"] |= {"latents": 4_000_000, "devices": 8}
    array_bench.settings["saes"]["small"] = {"data": "rows/x", "devices": 8}
    array_bench.write()
    said = command("plan", "--project", array_bench.file)
    assert "saes/s is split by latents over 8 devices, since it does not fit on one." in said
    assert "saes/small is split" not in said
