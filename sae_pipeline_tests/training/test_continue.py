"""`on_new_data: continue`."""

import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae_pipeline import load_sae, open_activations
from sae_pipeline.activations.batches.blend import Blend
from sae_pipeline.activations.harvest.streaming import Rounds
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training import build as training_build
from sae_pipeline.dictionary.training.preparation import prepare
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.runtime import Runtime
from testbed import tiny

ROWS, DIRECTIONS = tiny.planted_rows(12288, features=48)


@pytest.fixture
def living(array_bench):
    np.save(array_bench.root / "rows.npy", ROWS[:8192])
    array_bench.settings["saes"]["s"] |= {"on_new_data": "continue", "rows": 128 * 400}
    return array_bench


def grow(bench, rows):
    np.save(bench.root / "rows.npy", np.concatenate([ROWS[:8192], rows]))


def latents(bench):
    return pd.read_parquet(bench.store / "saes/s/latents.parquet")


def versions(bench):
    return json.loads((bench.store / "saes/s/lineage.json").read_text())["versions"]


def weights(bench):
    return (bench.store / "saes/s/sae_weights.safetensors").read_bytes()


def fvu(sae, rows):
    x = torch.from_numpy(rows)
    return float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum())


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.floats(0, 1), st.floats(0.01, 1), st.integers(1, 500))
def test_each_place_of_a_blend_is_one_new_or_one_old_row(natural, part, length):
    blend = Blend.of(natural, part, length, 1)
    counts = np.array([blend.new_before(place) for place in range(2 * length + 1)])
    assert counts[0] == 0
    assert set(np.diff(counts)) <= {0, 1}
    assert counts[length] == pytest.approx(blend.mean * length, abs=1.01)
    assert counts[-1] - counts[length] == pytest.approx(natural * length, abs=1.01)


@pytest.mark.parametrize(
    "more",
    [{"architecture": name} for name in ("topk", "batchtopk", "matryoshka", "nested_topk", "jumprelu", "relu", "gated")]
    + [{"standardize": True}, {"target_norm": 0, "whiten": 0}],
    ids=str,
)
def test_an_update_starts_at_the_published_sae_and_keeps_its_numbers(living, more, monkeypatch):
    living.settings["saes"]["s"] |= more
    living.build("saes")
    old, ids, starts, train = load_sae(living.store / "saes/s"), latents(living).id, [], training_build.train

    def spied(job, *rest):
        unmoved = job.model_copy(update={"update": job.update.model_copy(update={"new": {"rows/x": 0.0}, "seen": {}})})
        trainer = prepare(unmoved, "cpu", Ranks())[0]
        with monkeypatch.context() as patch:
            patch.setattr("sae_pipeline.dictionary.training.exporting.calibrate", lambda *_: None)
            starts.append(trainer.export())
        train(job, *rest)

    monkeypatch.setattr(training_build, "train", spied)
    grow(living, ROWS[8192:8300])
    living.build("saes")
    x, new, table = torch.from_numpy(ROWS[-512:]), load_sae(living.store / "saes/s"), latents(living)
    assert torch.isclose(starts[0].encode(x), old.encode(x), rtol=1e-3, atol=1e-3).float().mean() > 0.9999
    is_common = (old.encode(x) != 0).float().mean(0).numpy() > 0.02
    assert (torch.cosine_similarity(old.W_dec, new.W_dec)[is_common] > 0.9).all()
    assert (table.id == ids)[is_common].all()
    assert new.W_dec.norm(dim=1) == pytest.approx(old.W_dec.norm(dim=1), rel=1e-4)
    assert fvu(new, ROWS[-2048:]) < 1.1 * fvu(old, ROWS[-2048:]) + 0.005
    first, second = versions(living)
    assert (first["how"], second["how"], second["continues"]) == ("trained", "continued", first["weights"])
    assert (first["steps"], second["steps"]) == (400, 40)
    assert 0 < second["new_fraction"] < 0.04
    assert living.checks("saes/s")["worth_continuing"][0]


def test_spare_latents_take_up_new_features_and_are_listed(living):
    living.settings["saes"]["s"] |= {"latents": 96, "rows": 128 * 1000}
    living.build("saes")
    old, (other, directions) = load_sae(living.store / "saes/s"), tiny.planted_rows(3072, features=12, seed=1)
    grow(living, other[:2048])
    living.build("saes")
    new, table = load_sae(living.store / "saes/s"), latents(living)

    def nearest(sae, true):
        return (torch.from_numpy(true) @ torch.nn.functional.normalize(sae.W_dec).T).max(1)

    assert nearest(old, directions).values.max() < 0.8
    assert (nearest(new, directions).values > 0.9).float().mean() > 0.9
    assert set(table.status[nearest(new, directions).indices.numpy()]) == {"reborn"}
    is_found = nearest(old, DIRECTIONS).values > 0.9
    assert (nearest(new, DIRECTIONS).indices == nearest(old, DIRECTIONS).indices)[is_found].float().mean() > 0.9
    assert fvu(new, other[2048:]) < 0.25 * fvu(old, other[2048:])
    assert living.manifest("saes/s")["details"]["changes"]["reborn"] == (table.status == "reborn").sum()


def test_batches_hold_each_new_row_as_often_as_a_whole_training_would(living, monkeypatch):
    living.build("saes")
    before, seen, step = (
        {row.tobytes() for row in open_activations(living.store / "memmaps/rows/x")[:].numpy()},
        [],
        Trainer.step,
    )
    monkeypatch.setattr(Trainer, "step", lambda self, batches: (seen.extend(batches), step(self, seen[-1:])))
    grow(living, ROWS[8192:8900])
    living.build("saes")
    now = {row.tobytes() for row in open_activations(living.store / "memmaps/rows/x")[:].numpy()}
    rows = pd.Series([row.tobytes() for row in torch.cat(seen).float().numpy()])
    counts, is_new = rows.value_counts(), rows.isin(now - before)
    assert set(rows) <= now
    assert counts[list(now - before)].mean() == pytest.approx(128 * 400 / len(now), rel=0.15)
    assert is_new[:512].mean() > 2 * is_new[-512:].mean() > 0


@pytest.mark.parametrize("cache", [True, False])
def test_text_is_continued_and_resumed_exactly(text_bench, tmp_path, cache, monkeypatch):
    text_bench.settings["activations"]["lm"] |= {} if cache else {"cache": False, "round_rows": 1024}
    text_bench.settings["saes"]["s"] |= {"on_new_data": "continue", "architecture": "matryoshka", "rows": 128 * 200}
    text_bench.settings["saes"]["twin"] = text_bench.settings["saes"]["s"] | {"seed": 1}
    text_bench.build("saes")
    old, before = load_sae(text_bench.store / "saes/s"), text_bench.manifest("saes/s")["counts"]["train"]
    tiny.write_texts(text_bench.root / "text", range(12, 14))
    text_bench.build("memmaps")
    shutil.copytree(text_bench.store, tmp_path / "before", symlinks=True)
    loads, load = [], Rounds.load
    monkeypatch.setattr(Rounds, "load", lambda self, span, *rest: (loads.append(span), load(self, span, *rest))[1])
    text_bench.build("saes")
    uninterrupted, last = weights(text_bench), versions(text_bench)[-1]
    assert last["new_fraction"] == pytest.approx(
        1 - before / text_bench.manifest("saes/s")["counts"]["train"], abs=0.01
    )
    assert torch.cosine_similarity(old.W_dec, load_sae(text_bench.store / "saes/s").W_dec).median() > 0.9
    assert (len(loads) > 1, len(set(loads))) == (not cache, len(loads))  # the twins share each round

    shutil.rmtree(text_bench.store)
    shutil.copytree(tmp_path / "before", text_bench.store, symlinks=True)
    step = Trainer.step

    def stopping(self, batches):
        if self.steps_done == 21 and self.sae.config.seed == 0:
            raise KeyboardInterrupt
        step(self, batches)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", stopping)
        with pytest.raises(KeyboardInterrupt):
            text_bench.build("saes")
    text_bench.build("saes")
    assert text_bench.manifest("saes/s")["details"]["training"]["resumed_from_step"] == 21
    assert weights(text_bench) == uninterrupted


def test_what_retrains_and_what_does_not(living, caplog):
    living.settings["saes"]["s"] |= {"on_new_data": "retrain", "rows": 128 * 100}
    living.build("saes")
    living.settings["saes"]["s"]["on_new_data"] = "continue"
    assert living.build("saes") == []
    grow(living, ROWS[8192:8400])
    living.build("evals")
    continued = weights(living)
    living.materialize("saes/s", Runtime(force=True))
    assert weights(living) != continued
    assert living.build("evals") == ["evals/s"]
    living.settings["saes"]["s"]["k"] = 4
    with caplog.at_level(logging.WARNING):
        living.build("saes")
    assert "cannot continue, since `k` has changed" in caplog.text
    assert [each["how"] for each in versions(living)] == ["trained", "continued", "trained", "trained"]


def test_a_damaged_update_is_made_again_with_its_ids(living):
    living.build("saes")
    grow(living, ROWS[8192:8400])
    living.build("saes")
    whole, table = weights(living), latents(living)
    (living.store / "saes/s/sae_weights.safetensors").unlink()
    assert living.build("saes") == ["saes/s"]
    assert weights(living) == whole
    assert latents(living).equals(table)


def test_it_says_when_retraining_is_better(living):
    living.settings["saes"]["s"]["rows"] = 128 * 100
    living.build("saes")
    np.save(living.root / "rows.npy", 1.01 * ROWS[:8192])
    living.build("saes")
    passed, note = living.checks("saes/s")["worth_continuing"]
    assert not passed
    assert "100% of the rows were new" in note
    assert "--force --select saes/s" in living.manifest("saes/s")["warnings"][-1]


def test_rows_that_were_only_removed_are_no_news(living):
    living.build("saes")
    np.save(living.root / "rows.npy", ROWS[:4096])
    living.build("saes")
    assert versions(living)[-1]["new_fraction"] < 0.02
    assert versions(living)[-1]["changes"]["kept"] >= 48
