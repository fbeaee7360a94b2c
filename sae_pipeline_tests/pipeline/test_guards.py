"""Guards that no ordinary build passes through."""

from pathlib import Path

import pytest

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import StoreError
from sae_pipeline_tests.datasets.contents import contents
from testbed import tiny


def test_rows_are_not_evaluated_in_a_model_that_has_changed_since(text_bench):
    for section, key in (("datasets", "tokenizer"), ("activations", "model")):
        next(iter(text_bench.settings[section].values()))[key] = "model"
    tiny.save_gpt2(text_bench.root / "model")
    text_bench.build("saes")
    tiny.save_gpt2(text_bench.root / "model", seed=1)
    with pytest.raises(StoreError, match="The model or the dataset has changed since memmaps/lm/resid"):
        text_bench.materialize("evals/s")


def test_every_file_is_on_the_disk_before_its_version_is_published(array_bench, monkeypatch):
    synced, sync = set(), durable.sync
    monkeypatch.setattr(durable, "sync", lambda path: (synced.add(Path(path).parts[-2:]), sync(path)))
    array_bench.build("memmaps")
    assert {("draft", name) for name in array_bench.manifest("memmaps/rows/x")["files"]} <= synced


def test_a_damaged_segment_that_an_interrupted_build_left_is_not_used(text_bench, monkeypatch):
    with monkeypatch.context() as patch:
        text_bench.build("files")
        patch.setattr(Draft, "publish", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            text_bench.build("datasets")
    (chunk,) = text_bench.store.glob(".work/datasets/text/segments/*/val-*/bin")
    chunk.write_bytes(chunk.read_bytes()[:-4] + b"\1\0\0\0")
    text_bench.build("datasets")
    found = contents(text_bench.store / "datasets/text")
    assert text_bench.manifest("datasets/text")["work"] == {
        "computed": len(found["val"]),
        "reused": len(found["train"]),
    }


def test_a_selection_takes_in_the_assets_between_its_own(text_bench):
    between = ["datasets/text", "shards/lm", "memmaps/lm/resid", "saes/s"]
    assert text_bench.pipeline().connected(["saes/s", "datasets/text"]) == between
