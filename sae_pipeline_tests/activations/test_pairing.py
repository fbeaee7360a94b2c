"""Misaligned rows would train, and look plausible. Here two sites hold the same values, so a wrong pair shows."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sae_pipeline import load_sae, open_features
from sae_pipeline.activations.batches.mixture import Mixture
from sae_pipeline.activations.storage.memmaps import RECORD_KEYS
from sae_pipeline.activations.storage.paired import PairedRows
from sae_pipeline.activations.storage.reader import Activations, divided
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import ConfigError, DataError, StoreError
from sae_pipeline_tests.activations.test_imported_shards import write_tar
from testbed import tiny

SAE = {"latents": 16, "k": 2, "rows": 2048, "batch_size": 128, "eval_items": 0}


def paired(bench, *sites, split="train"):
    return PairedRows([Artifact(bench.store / "memmaps" / site) for site in sites], split)


def assert_halves_agree(rows):
    first, second = rows.chunk(2, -1)
    torch.testing.assert_close(first, second, rtol=0.02, atol=0.02)
    assert not torch.allclose(first, second.roll(1, 0), rtol=0.02, atol=0.02)


@pytest.fixture
def two_sets(text_bench, gpt2):
    """What block 0 gives, block 1 takes."""
    sets = text_bench.settings["activations"] = {
        "a": {"dataset": "text", "model": gpt2, "sites": {"x": "transformer.h.0"}},
        "b": {"dataset": "text", "model": gpt2, "sites": {"x": {"module": "transformer.h.1", "signal": "input"}}},
    }
    text_bench.settings |= {"segment_mb": 0.05, "saes": {"s": {"crosscode": ["a/x", "b/x"], **SAE}}}
    return sets


def assert_paired(bench):
    """Also that no row is left out which both have."""
    for split in ("train", "val"):
        rows, alone = paired(bench, "a/x", "b/x", split=split), []
        assert_halves_agree(rows[:])
        for site in ("a/x", "b/x"):
            own = Activations(Artifact(bench.store / "memmaps" / site), split)
            alone.append({own.origin(at)[:3] for at in range(len(own))})
        assert {rows.origin(at)[:3] for at in range(len(rows))} == alone[0] & alone[1]


def test_through_caps_additions_and_deletions(text_bench, two_sets):
    two_sets["b"] |= {"max_rows": 3001, "max_val_rows": 500, "dtype": "bfloat16", "keep_shards": False}
    changes = [
        lambda: None,
        lambda: tiny.write_texts(text_bench.root / "text", range(12, 16)),
        lambda: [(text_bench.root / f"text/text{number:03d}.txt").unlink() for number in (0, 5, 6, 13)],
        lambda: two_sets["a"].update(max_rows=1777),
    ]
    for change in changes:
        change()
        text_bench.build("memmaps")
        assert_paired(text_bench)
    text_bench.build("saes")
    manifest = text_bench.manifest("saes/s")
    assert manifest["counts"]["train"] == len(paired(text_bench, "a/x", "b/x"))
    assert any("rows of b/x have a partner" in each for each in manifest["warnings"])


def test_a_set_that_was_built_on_older_text_still_pairs_rightly(text_bench, two_sets):
    text_bench.build("memmaps")
    (text_bench.root / "text/text002.txt").write_text(tiny.prose(77))
    for key in ("files/text", "datasets/text", "shards/b", "memmaps/b/x"):
        text_bench.materialize(key)
    rows = paired(text_bench, "a/x", "b/x", split=None)
    assert_halves_agree(rows[:])
    assert "text002.txt" not in {rows.origin(int(at)).path for at in rows.unit_starts[:-1]}


def test_examples_are_of_the_right_tokens_where_units_have_no_partner(text_bench, two_sets):
    two_sets["b"]["max_rows"] = 2000
    text_bench.settings["saes"] = {"s": {"data": "a/x", "target": "b/x", **SAE}}
    text_bench.build("features")
    probe = load_sae(text_bench.store / "saes/s").attach()
    examples = [(each.number, each.examples[0]) for each in open_features(text_bench.store / "features/s") if each.max]
    assert len(examples) > 8
    for number, example in examples:
        found = probe.codes("".join(example.tokens[1:]))[0, :, number]
        assert float(found.max()) == pytest.approx(example.activation, rel=0.05)


@pytest.mark.parametrize("cache", [True, False])
def test_training_sees_pairs_when_it_starts_and_when_it_continues(text_bench, two_sets, monkeypatch, cache):
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batches: (seen.extend(batches), step(self, seen[-1:])))
    for each in two_sets.values():
        each |= {"sample_positions": 20} | ({} if cache else {"cache": False, "sample_rows": 512})
    two_sets["b"] |= {"max_rows": 4000, "batch_size": 3} | ({} if cache else {"round_rows": 300})
    text_bench.settings["saes"]["s"]["on_new_data"] = "continue"
    text_bench.build("saes")
    tiny.write_texts(text_bench.root / "text", range(12, 18))
    text_bench.build("saes")
    assert text_bench.manifest("saes/s")["details"]["changes"]["kept"] > 8
    assert len(seen) > 16
    assert_halves_agree(torch.cat(seen).float())


def test_arrays_pair_by_number_under_the_first_ones_split(bench):
    numbers = np.arange(3000, dtype=np.float32)
    np.save(bench.root / "x.npy", np.stack([numbers, -numbers], 1))
    np.save(bench.root / "y.npy", np.asfortranarray(np.stack([numbers] * 3, 1).reshape(500, 6, 3)))
    bench.settings = {"activations": {"a": {"arrays": {"x": "x.npy", "y": "y.npy"}, "val_fraction": 0.3}}}
    bench.build("memmaps")
    for first, second in ("xy", "yx"):
        for split in ("train", "val"):
            rows = paired(bench, f"a/{first}", f"a/{second}", split=split)[:].abs()
            assert torch.equal(rows[:, 0], Activations(Artifact(bench.store / "memmaps/a" / first), split)[:][:, 0])
            assert (rows == rows[:, :1]).all()
    rows = pickle.loads(pickle.dumps(paired(bench, "a/x", "a/y")))

    @settings(derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 99), st.integers(1, 300), st.sampled_from([100, 10**6]))
    def any_part_in_any_order(seed, quota, shuffle_rows):
        for part in divided(rows, lambda ids: np.random.default_rng(seed).random(len(ids)) < 0.5):
            batch = Mixture({"a": part}, {"a": quota}, seed, shuffle_rows, 512).batch(seed).abs()
            assert (batch == batch[:, :1]).all()
            assert torch.isin(batch[:, 0], part[:][:, 0]).all()

    any_part_in_any_order()


def test_another_partner_retrains_even_where_only_its_own_holdout_changed(bench):
    x, y = tiny.planted_map(2048)
    np.save(bench.root / "x.npy", x)
    np.save(bench.root / "y.npy", y)
    sae = {"data": "a/x", "target": "a/y", "on_new_data": "continue", **SAE}
    bench.settings = {
        "activations": {"a": {"arrays": {"x": "x.npy", "y": "y.npy"}, "val_fraction": 0.3}},
        "saes": {"s": sae},
    }
    bench.build("saes")
    before = bench.manifest("saes/s")["parts"]["weights"]
    y[Activations(Artifact(bench.store / "memmaps/a/y"), "val").origin(0).item] += 1
    np.save(bench.root / "y.npy", y)
    bench.build("saes")
    assert bench.manifest("saes/s")["parts"]["weights"] != before

    np.save(bench.root / "y.npy", y[:-1])
    with pytest.raises(DataError, match=r"saes.s: a/x and a/y do not pair, since they have 2,048 and 2,047 rows"):
        bench.build("saes")


def test_tars_pair_by_the_keys_of_their_records(bench):
    values = {key: np.random.default_rng(key).normal(size=(3 + key, 4)).astype(np.float32) for key in range(20)}
    write_tar(bench.root / "run/one.tar", {f"{key}.npy": rows for key, rows in values.items()})
    write_tar(bench.root / "run/two.tar", {f"{key}.npy": 2 * values[key] for key in reversed(values)})
    bench.settings = {"activations": {"t": {"shards": "run", "sites": {"x": "one", "y": "two"}, "val_fraction": 0.3}}}
    bench.build("memmaps")
    for split in ("train", "val"):
        assert_halves_agree(paired(bench, "t/x", "t/y", split=split)[:] * torch.tensor([2.0] * 4 + [1] * 4))
    memmaps = [Artifact(bench.store / "memmaps/t" / site) for site in "xy"]
    del memmaps[1].manifest.files[RECORD_KEYS]
    with pytest.raises(StoreError, match="materialize memmaps/t/y again"):
        PairedRows(memmaps, "train")

    write_tar(bench.root / "run/two.tar", {f"{key + 1}.npy": rows for key, rows in values.items()})
    bench.build("memmaps")
    with pytest.raises(DataError, match="do not hold the same records"):
        paired(bench, "t/x", "t/y")


def test_sites_of_unlike_shapes_are_refused(image_bench):
    sites = {"patches": "embeddings.patch_embeddings", "late": "encoder.layer.1"}
    image_bench.settings["activations"]["vit"]["sites"] = sites
    image_bench.settings["saes"] = {"s": {"data": "vit/patches", "target": "vit/late", **SAE}}
    with pytest.raises(DataError, match=r"saes.s: .* they have 16 and 17 positions for an item"):
        image_bench.build("saes")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"dataset": "other"}, "they ran the datasets text and other"),
        ({"keep": "first"}, "differ in `keep`"),
        ({"positions": "pooled"}, "differ in `positions`"),
        ({"sample_positions": 8, "seed": 1}, "differ in `seed`"),
        ({"cache": False}, "differ in `cache`"),
        ({"arrays": {"x": "x.npy"}}, "imported rows pair only within their set"),
    ],
)
def test_the_project_file_refuses_what_cannot_pair(text_bench, two_sets, change, said):
    text_bench.settings["datasets"]["other"] = text_bench.settings["datasets"]["text"]
    two_sets["b"] = change if "arrays" in change else two_sets["b"] | change
    two_sets["a"] |= {"sample_positions": 8} if "seed" in change else {}
    with pytest.raises(ConfigError, match=f"saes.s.crosscode: a/x and b/x do not pair, since .*{said}"):
        text_bench.write()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"crosscode": ["a/x"]}, "two or more different sites"),
        ({"crosscode": ["a/x", "a/x"]}, "two or more different sites"),
        ({"crosscode": "a/x"}, "two or more different sites"),
        ({"crosscode": ["a/x", "b/y"]}, "crosscode: there is no site 'b/y'"),
        ({"crosscode": ["a/x", "b/x"], "data": "b/x"}, "`data` or `crosscode`, not both"),
        ({"crosscode": ["a/x", "b/x"], "target": "b/x"}, "`target` or `crosscode`, not both"),
        ({"crosscode": ["a/x", "b/x"], "eval_data": "b/x"}, "takes no `eval_data`"),
        ({"data": "a/x", "target": "a/y"}, "target: there is no site 'a/y'"),
        ({"data": "a/x", "target": "a/x"}, "`target` is also an input"),
        ({"data": "a/x", "skip": True}, "`skip` is for a transcoder"),
        ({"data": "a/x", "target": "b/x", "standardize": True}, "`standardize` is only for an SAE"),
    ],
)
def test_keys_that_do_not_fit_together(text_bench, two_sets, keys, said):
    text_bench.settings["saes"] = {"s": keys}
    with pytest.raises(ConfigError, match=said):
        text_bench.write()


def test_layers_fill_targets_and_crosscoded_sites(text_bench, two_sets):
    for each in two_sets.values():
        each |= {"layers": [0, 2], "sites": {"x": "h.*", "y": "h.*.mlp"}}
    text_bench.settings["saes"] = {
        "t": {"data": "a/x", "target": "a/y", "eval_data": "b/x"},
        "models": {"crosscode": ["b/x", "a/x"]},
        "layers": {"crosscode": "a/x"},
    }
    saes = text_bench.write().saes
    assert {name: sae.sites for name, sae in saes.items()} == {
        "t__layer0": ["a/x_0", "a/y_0"],
        "t__layer2": ["a/x_2", "a/y_2"],
        "models__layer0": ["b/x_0", "a/x_0"],
        "models__layer2": ["b/x_2", "a/x_2"],
        "layers": ["a/x_0", "a/x_2"],
    }
    assert saes["t__layer2"].paired(*saes["t__layer2"].eval_data) == ["b/x_2", "b/y_2"]
    assert (saes["t__layer0"].architecture, saes["layers"].architecture) == ("topk", "batchtopk")
