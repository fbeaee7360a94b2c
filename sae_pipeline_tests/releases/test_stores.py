"""What a release stored opens, whole, in every later one."""

import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from sae_pipeline import load_sae
from sae_pipeline.pipeline.maintenance import verify
from sae_pipeline.pipeline.plan import make_plan
from sae_pipeline.runtime import Runtime
from sae_pipeline.training.sparsity import SparsityController
from sae_pipeline_tests import tiny
from sae_pipeline_tests.datasets.contents import built, contents, paths
from sae_pipeline_tests.releases.freezing import readings


def thawed(name, bench):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as tar:
        tar.extractall(bench.root, filter="data")
    bench.settings = yaml.safe_load(bench.file.read_text())
    return bench


@pytest.fixture(params=["format-1", "rules-2"])
def released(request, bench):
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
    assert released.materialize("evals/text").reason is released.materialize("reports/text").reason is None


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
