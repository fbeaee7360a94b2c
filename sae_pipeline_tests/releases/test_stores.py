"""What a release stored opens, whole, in every later one."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_features
from sae_pipeline.cli import app
from sae_pipeline.pipeline.maintenance import verify
from sae_pipeline.pipeline.plan import make_plan
from sae_pipeline.runtime import Runtime
from sae_pipeline.training.sparsity import SparsityController
from sae_pipeline_tests import tiny
from sae_pipeline_tests.datasets.contents import built, contents, paths
from sae_pipeline_tests.releases.archives import thawed
from sae_pipeline_tests.releases.freezing import readings


@pytest.fixture(params=["format-1", "rules-2", "features-1", "release-2"])
def released(request, bench):
    return thawed(request.param, bench)


@pytest.fixture(params=["format-1", "rules-2"])
def first_recipe(request, bench):
    return thawed(request.param, bench)


@pytest.fixture
def first(bench):
    return thawed("format-1", bench)


def test_readers_give_what_they_gave(released):
    assert list(verify(released.pipeline(), Runtime())) == []
    expected = load_file(released.root / "readings.safetensors")
    torch.testing.assert_close(readings(released.store), expected, rtol=1e-4, atol=1e-4)


def test_nothing_is_built_again_and_an_interrupted_training_resumes(released):
    assert released.build("saes") == ["saes/unfinished"]
    assert released.manifest("saes/unfinished")["details"]["training"]["resumed_from_step"] == 20
    assert released.build("saes") == []


def test_evaluating_again_adds_metrics_and_changes_no_sound_one(first_recipe):
    def metrics():
        found = json.loads((first_recipe.store / "evals/text/metrics.json").read_text())
        return {key: value for key, value in found.items() if isinstance(value, float)}

    before = metrics()
    assert first_recipe.materialize("evals/text").reason == "stage changed"
    first_recipe.materialize("reports/text")
    assert "fvu_typical" in metrics().keys() - before.keys()
    # Those releases gave this ratio even where ablation lowered the cross-entropy, as it does in a random model.
    assert before["ce_ablated"] < before["ce_clean"]
    assert before.keys() - metrics().keys() == {"ce_recovered"}
    del before["ce_recovered"]
    assert {key: metrics()[key] for key in before} == pytest.approx(before, rel=1e-3)


def test_an_earlier_recipe_stays_until_the_weights_must_change_anyway(first_recipe):
    def recipe(name):
        return first_recipe.manifest(f"saes/{name}")["inputs"].get("recipe")

    assert any(notice.startswith("saes/text was built by an") for notice in make_plan(first_recipe.pipeline()).notices)
    first_recipe.build("saes")
    assert recipe("text") is recipe("unfinished") is None
    first_recipe.materialize("saes/unfinished", Runtime(force=True))
    assert recipe("unfinished") == "2"
    assert first_recipe.build("saes") == []
    tiny.write_texts(first_recipe.root / "text", range(50, 56), size=200)
    assert "saes/text" in first_recipe.build("saes")
    assert recipe("text") == "2"


def test_the_sparsity_controller_saves_its_state_under_the_released_names(released):
    assert set(SparsityController(load_sae(released.store / "saes/text"), "cpu").state()) == {"coefficient", "steering"}


def test_new_data_follows_the_rules_that_a_dataset_was_built_by(first):
    notices = make_plan(first.pipeline()).notices
    assert any(notice.startswith("datasets/text was built by an earlier release") for notice in notices)
    before = contents(first.store / "datasets/text")
    tiny.write_texts(first.root / "text", [50], size=200)
    after = built(first)
    assert {split: [pair for pair in pairs if pair[0] != "text050.txt"] for split, pairs in after.items()} == before
    assert first.manifest("datasets/text")["work"]["reused"] == len(before["train"] + before["val"])
    first.build("datasets", Runtime(force=True))
    assert first.manifest("datasets/text")["inputs"]["rules"] == "2"


def test_a_card_that_the_first_release_read_stays_and_is_named(first):
    (first.root / "text/README.md").write_text("A card.")
    (first.root / "text/a.jsonl").write_text('{"text": "A record."}')
    assert "README.md" in paths(built(first))
    assert "read as data, as the first release did" in first.manifest("files/text")["warnings"][0]
    first.build("datasets", Runtime(force=True))
    assert "README.md" not in paths(built(first))


def test_export_gives_saelens_the_hook_name_that_the_release_did_not(first_recipe, tmp_path):
    checkpoint, exported = first_recipe.store / "saes/text", tmp_path / "exported"
    CliRunner().invoke(app, ["export", str(checkpoint), str(exported), "--format", "saelens"], catch_exceptions=False)
    before, after = (json.loads((each / "cfg.json").read_text())["metadata"] for each in (checkpoint, exported))
    assert after["hook_name"] == f"blocks.{before['hook_name'].rpartition('.')[2]}.hook_resid_post"
    assert (Path(after["model_name"]) / "config.json").is_file()
    assert torch.equal(load_sae(exported).attach().codes("kalo mine"), load_sae(checkpoint).attach().codes("kalo mine"))


def test_a_continued_sae_goes_on_with_its_labels_and_its_kept_version(bench):
    def mine():
        return [each.id for each in open_features(bench.store / "features/living") if each.label == "a name of my own"]

    thawed("features-1", bench)
    before, (kept,) = mine(), bench.store.glob(".versions/saes/*/*/kept.json")
    tiny.write_texts(bench.root / "text", range(50, 56), size=200)
    bench.settings["saes"] = {"living": bench.settings["saes"]["living"]}
    bench.build()
    assert load_sae(bench.store / "saes/living").metadata["lineage"]["update"] == 2
    assert mine() == before != []
    assert load_sae(kept.parent).metadata["lineage"]["update"] == 1
