"""`checkpoint`, `eval_data` and `compare`."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_activations, open_features
from sae_pipeline.analysis.exports.checkpoints import export_checkpoint
from sae_pipeline.cli import app
from sae_pipeline.dictionary.latent_axes import reorder
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.sae.foreign_files import tensors, write_saelens
from testbed import tiny


def metrics(bench, name):
    return json.loads((bench.store / "evals" / name / "metrics.json").read_text())


def as_saelens(sae, folder, **stated):
    weights = {name: getattr(sae, name).data for name in ("W_enc", "W_dec", "b_enc", "b_dec")}
    return write_saelens(folder, weights, architecture="topk", k=sae.k, **stated)


def test_theirs_gets_all_that_ours_does_and_is_pinned(text_bench, hub):
    text_bench.build()
    ours = load_sae(text_bench.store / "saes/s")
    as_saelens(ours, hub.folder / hub.commit / "one", hook_name="blocks.2.hook_resid_pre")
    saes = text_bench.settings["saes"]
    saes["theirs"] = {"checkpoint": "hf://lab/saes/one", "data": "lm/resid", "eval_items": 8}
    saes["tuned"] = saes["s"] | {"init_from": "theirs", "rows": 256}
    plan = make_plan(text_bench.pipeline())
    assert "saes/theirs" in plan.estimates("cpu")
    assert {f"{stage}/theirs" for stage in ("saes", "evals", "features", "labels", "reports")} < {*text_bench.build()}
    for key in ("fvu", "l0", "ce_spliced", "cknna"):
        assert metrics(text_bench, "theirs")[key] == pytest.approx(metrics(text_bench, "s")[key])
    densities = [open_features(text_bench.store / "features" / name).table["density"] for name in ("s", "theirs")]
    assert densities[0] == densities[1]
    assert text_bench.checks("saes/theirs")["fits_site"][0]
    assert torch.cosine_similarity(load_sae(text_bench.store / "saes/tuned").W_dec, ours.W_dec).min() > 0.9
    with ours.attach() as first, load_sae(text_bench.store / "saes/theirs").attach(first.model) as second:
        assert torch.equal(first.codes("kalo mine"), second.codes("kalo mine"))
    hub.commit = "b" * 40
    assert text_bench.build() == []


def test_each_layer_gets_its_own_and_a_wrong_site_is_said(text_bench):
    text_bench.settings["activations"]["lm"] |= {"layers": "0-1", "sites": {"resid": "h.*"}, "cache": False}
    text_bench.settings["saes"]["s"]["data"] = "lm/resid_1"
    text_bench.build("saes")
    for layer in (0, 1):
        stated = {"hook_name": "blocks.1.hook_resid_post", "context_size": 16 + 16 * layer}
        as_saelens(load_sae(text_bench.store / "saes/s"), text_bench.root / f"theirs/{layer}", **stated)
    text_bench.settings["saes"]["t"] = {"checkpoint": "theirs/*", "data": "lm/resid"}
    assert text_bench.build("saes") == ["saes/t__layer0", "saes/t__layer1"]
    assert text_bench.checks("saes/t__layer1")["fits_site"][0]
    passed, said = text_bench.checks("saes/t__layer0")["fits_site"]
    assert not passed
    assert all(each in said for each in ("h.0, which is another site", "blocks.1.hook_resid_post", "16 tokens"))
    write_saelens(text_bench.root / "theirs/1", tensors(), architecture="topk", k=4)
    assert text_bench.build("saes") == ["saes/t__layer1"]
    assert "Its FVU is" in text_bench.checks("saes/t__layer1")["fits_site"][1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"checkpoint": "narrow"}, "saes.s.checkpoint: it takes rows of width 16, and rows/x has 32"),
        ({"checkpoint": "gone"}, "saes.s.checkpoint: there is no .*gone"),
        ({"checkpoint": "scaled"}, "saes.s.checkpoint: .*norm_scaling_factor"),
        ({"checkpoint": "narrow", "k": 8}, "`k` has no effect beside `checkpoint`"),
        ({"norm_scaling_factor": 2}, "has no effect without `checkpoint`"),
        ({"eval_data": "rows/y"}, "saes.s.eval_data: there is no site 'rows/y'"),
    ],
)
def test_what_does_not_fit_is_named(array_bench, keys, message):
    write_saelens(array_bench.root / "narrow", tensors(16))
    write_saelens(array_bench.root / "scaled", tensors(), normalize_activations="expected_average_only_in")
    array_bench.settings["saes"]["s"] = {"data": "rows/x"} | keys
    with pytest.raises(ConfigError, match=message):
        array_bench.build("saes")


def test_eval_data_scores_other_rows_and_retrains_nothing(array_bench):
    array_bench.build()
    sae, rows = load_sae(array_bench.store / "saes/s"), np.load(array_bench.root / "rows.npy")
    feature = int(sae.encode(rows).count_nonzero(0).argmax())
    np.save(array_bench.root / "other.npy", rows[sae.encode(rows)[:, feature].numpy() > 0])
    np.save(array_bench.root / "narrow.npy", tiny.planted_rows(512, width=16)[0])
    for name in ("other", "narrow"):
        array_bench.settings["activations"][name] = {"arrays": {"x": f"{name}.npy"}, "val_fraction": 0.5}
    array_bench.settings["saes"]["s"]["eval_data"] = ["other/x"]
    assert [key for key in array_bench.build() if key.endswith("/s")] == ["evals/s", "reports/s"]
    found, x = metrics(array_bench, "s"), open_activations(array_bench.store / "memmaps/other/x", "val")[:].double()
    own = found["eval_data"]["other/x"]
    assert own["fvu"] == pytest.approx(float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()), rel=1e-4)
    assert found.keys() - own.keys() == {"eval_data"}
    assert (own["shifted"][0]["feature"], own["shifted"][0]["here"]) == (feature, 1)
    array_bench.settings["saes"]["s"]["eval_data"] = "narrow/x"
    with pytest.raises(ConfigError, match=r"saes.s.eval_data: narrow/x has width 16"):
        array_bench.build()


def test_compare_matches_a_shuffled_copy_on_the_same_rows(text_bench, monkeypatch):
    del text_bench.settings["saes"]["s"]["eval_items"]
    text_bench.build()
    monkeypatch.chdir(text_bench.root)
    sae, order = load_sae("artifacts/saes/s"), torch.randperm(64, generator=torch.Generator().manual_seed(0))
    x = open_activations("artifacts/memmaps/lm/resid", "val")[:]
    codes = sae.encode(x).double().numpy()
    reorder(sae, order)
    sae.W_dec[0] *= -1
    export_checkpoint(sae, text_bench.root / "theirs", "sparsify")
    shutil.copytree("theirs", "twin")
    result = CliRunner().invoke(app, ["compare", "s", "theirs"])
    assert "63 features match" in result.output, result.exception
    record = json.loads((text_bench.root / "compare-s-theirs/comparison.json").read_text())
    assert record["a"]["metrics"]["ce_spliced"] == pytest.approx(metrics(text_bench, "s")["ce_spliced"])
    assert record["b"]["metrics"]["fvu"] == pytest.approx(
        float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()), rel=1e-4
    )
    b = pandas.read_parquet("compare-s-theirs/b.parquet")
    assert b.nearest[1:].tolist() == order[1:].tolist()
    assert b.matched.tolist() == [False] + [True] * 63
    assert b.correlation[1:].dropna().to_numpy() == pytest.approx(1, abs=1e-4)
    assert b.correlation[0] == pytest.approx(np.corrcoef(codes[:, order[0]], codes[:, b.nearest[0]])[0, 1], abs=1e-4)
    assert "--data" in str(CliRunner().invoke(app, ["compare", "twin", "theirs"]).exception)
    assert "64 features match" in CliRunner().invoke(app, ["compare", "twin", "theirs", "--data", "lm/resid"]).output
    assert "no comparison" in str(CliRunner().invoke(app, ["compare", "s", "theirs", "--out", "text"]).exception)


def test_a_site_with_no_hook_name_is_saved_under_its_full_name(text_bench):
    text_bench.settings["activations"]["lm"]["sites"]["resid"] = "h.1.ln_2"
    text_bench.settings["saes"]["s"]["rows"] = 256
    text_bench.build("saes")
    stated = json.loads((text_bench.store / "saes/s/cfg.json").read_text())["metadata"]
    assert (stated["hook_name"], stated["model_class_name"]) == ("transformer.h.1.ln_2", "AutoModelForCausalLM")


def test_one_name_goes_from_a_checkpoint_to_a_training_and_back(array_bench):
    trained = array_bench.settings["saes"]["s"] | {"on_new_data": "continue", "rows": 2560}
    write_saelens(array_bench.root / "theirs", tensors())
    for settings in ({"data": "rows/x", "checkpoint": "theirs"}, trained) * 2:
        array_bench.settings["saes"]["s"] = settings
        assert "reports/s" in array_bench.build()
    versions = json.loads((array_bench.store / "saes/s/lineage.json").read_text())["versions"]
    assert [each["how"] for each in versions] == ["imported", "trained"]
    assert array_bench.manifest("saes/s")["work"]["computed"] == 0
