"""What a release stored opens, whole, in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_features
from sae_pipeline.cli import app
from sae_pipeline.dictionary.training.sparsity import SparsityController
from sae_pipeline.engine.pipeline.maintenance import verify
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline_tests.datasets.contents import built
from sae_pipeline_tests.releases.archives import thawed
from sae_pipeline_tests.releases.freezing import readings
from testbed import tiny
from testbed.workbench import Workbench

UP_TO_SAES = ("files/", "datasets/", "shards/", "memmaps/", "saes/")


@pytest.fixture(params=["format-1", "rules-2", "features-1", "release-2", "meanings-1", "circuits-1"])
def released(request, bench):
    return thawed(request.param, bench)


@pytest.fixture(params=["format-1", "rules-2"])
def before_features(request, bench):
    return thawed(request.param, bench)


@pytest.fixture
def first(bench):
    return thawed("format-1", bench)


def test_readers_give_what_they_gave(released):
    assert list(verify(released.pipeline(), Runtime())) == []
    expected = load_file(released.root / "readings.safetensors")
    torch.testing.assert_close(readings(released.store), expected, rtol=1e-4, atol=1e-4)


def test_no_sae_is_trained_again(released):
    del released.settings["saes"]["unfinished"]
    # The first release did not keep the keys of imported records. Converting them again changes no row.
    lacking = set() if (released.store / "features").exists() else {"memmaps/tars/x"}
    planned = {key for key in make_plan(released.pipeline()).reasons if key.startswith(UP_TO_SAES)}
    built = set(released.build("saes"))
    dataset = released.manifest("datasets/text")
    if "datasets/text" in planned:  # it gains the index of its records, and so do its rows
        assert not any(key.startswith("saes/") or released.manifest(key)["work"]["computed"] for key in built)
        assert (dataset["format"], "records.npy" in dataset["files"]) == (2, True)
    else:
        assert planned == built == lacking
    assert released.build("saes") == []


@pytest.mark.parametrize("name", ["features-1", "release-2"])
def test_an_interrupted_training_resumes(bench, name):
    assert thawed(name, bench).build("saes") == ["saes/unfinished"]
    assert bench.manifest("saes/unfinished")["details"]["training"]["resumed_from_step"] == 20


def test_an_interrupted_training_of_the_first_release_still_opens(first, caplog):
    first.build("saes")
    (aside,) = first.store.glob(".aside/saes/unfinished/*/checkpoints/step-*")
    assert str(aside) in caplog.text
    assert load_sae(aside).metadata["step"] == 20


def test_the_second_releases_reports_are_made_again_once_and_keep_peoples_labels(bench):
    saes = thawed("release-2", bench).settings["saes"]
    bench.settings["saes"] = {name: saes[name] for name in ("living", "diff")}
    (mine,) = (each for each in open_features(bench.store / "features/living") if each.by == "person")
    assert mine.steers is None
    remade = {f"{stage}/{name}" for stage in ("features", "labels", "reports") for name in ("living", "diff")}
    assert set(bench.build()) == remade
    now = open_features(bench.store / "features/living")[mine.number]
    assert (now.id, now.label, now.note) == (mine.id, mine.label, mine.note)
    (bench.root / "gpt2/eval_results.json").touch()
    assert bench.build() == []
    (bench.root / "gpt2/eval_results.json").write_text("{}")
    bench.materialize("files/text", Runtime(force=True))
    assert bench.build() == []
    assert load_sae(bench.store / "saes/living").attach().codes("kalo mine").any()


@pytest.mark.parametrize("name", ["faults-1", "faults-2"])
def test_only_saes_on_wrong_rows_are_trained_again(bench, name):
    wrong = {f"saes/{each}" for each in thawed(name, bench).settings["saes"]} - {"saes/sound"}
    assert {key for key in make_plan(bench.pipeline()).reasons if key.startswith("saes/")} == wrong
    assert {key for key in bench.build("saes") if key.startswith("saes/")} == wrong
    assert all(bench.manifest(key)["work"]["computed"] for key in wrong)
    assert bench.build("saes") == []


def test_effects_that_were_measured_in_bfloat16_are_measured_again(bench):
    saes = thawed("release-2", bench).settings["saes"]
    bench.settings["saes"] = {"living": saes["living"]}
    memmap = bench.pipeline().store.require("memmaps/lm/resid")
    memmap.details["source"]["precision"] = "bfloat16"
    memmap.manifest.write(memmap.folder)
    assert set(bench.build()) == {f"{stage}/living" for stage in ("evals", "features", "labels", "reports")}
    assert bench.build() == []


def test_new_data_gives_what_a_new_store_would(released, tmp_path):
    for section in ("saes", "studies", "circuits"):
        released.settings.pop(section, None)
    tiny.write_texts(released.root / "text", range(50, 56), size=20_000)
    (released.root / "text/README.md").write_text("A card.")
    (released.root / "text/a.jsonl").write_text('{"text": "<|endoftext|>A record."}')
    fresh = Workbench(shutil.copytree(released.root, tmp_path / "fresh", ignore=shutil.ignore_patterns("artifacts")))
    fresh.settings = released.settings
    assert built(released) == built(fresh)


def test_evaluating_again_adds_metrics_and_changes_no_sound_one(before_features):
    def metrics():
        found = json.loads((before_features.store / "evals/text/metrics.json").read_text())
        return {key: value for key, value in found.items() if isinstance(value, float)}

    before = metrics()
    assert before_features.materialize("evals/text").reason == "stage changed"
    before_features.materialize("reports/text")
    assert "fvu_typical" in metrics().keys() - before.keys()
    # Those releases gave this ratio even where ablation lowered the cross-entropy, as it does in a random model.
    assert before["ce_ablated"] < before["ce_clean"]
    assert before.keys() - metrics().keys() == {"ce_recovered"}
    del before["ce_recovered"]
    assert {key: metrics()[key] for key in before} == pytest.approx(before, rel=1e-3)


def test_the_sparsity_controller_saves_its_state_under_the_released_names(released):
    assert set(SparsityController(load_sae(released.store / "saes/text"), "cpu").state()) == {"coefficient", "steering"}


def test_export_gives_saelens_the_hook_name_that_the_release_did_not(before_features, tmp_path):
    checkpoint, exported = before_features.store / "saes/text", tmp_path / "exported"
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
