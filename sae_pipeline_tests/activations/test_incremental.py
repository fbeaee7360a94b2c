import itertools
import shutil

import pytest
import torch

from sae_pipeline import ShardLoader
from sae_pipeline.activations.harvest import run
from sae_pipeline.engine.store.segments import SegmentSink
from sae_pipeline.errors import StoreError
from sae_pipeline_tests.activations.references import origins, stored
from testbed import tiny


def snapshot(bench):
    splits = [stored(bench, "lm/resid", split) for split in ("train", "val")]
    fingerprint = bench.manifest("memmaps/lm/resid")["parts"]
    return [rows[:] for rows in splits], splits[0].stats.mean, [origins(rows) for rows in splits], fingerprint


def assert_same(one, other):
    torch.testing.assert_close(one[:2], other[:2], atol=1e-4, rtol=1e-4)
    assert one[2:] == other[2:]


def clean_snapshot(bench):
    shutil.rmtree(bench.store)
    bench.build("memmaps")
    return snapshot(bench)


@pytest.mark.parametrize("keep_shards", [True, False])
def test_a_rerun_rename_or_removal_loads_no_model(bench, lm, loads, keep_shards):
    lm["keep_shards"] = keep_shards
    bench.build("memmaps")
    assert loads == ["float32"]
    assert bench.build("memmaps") == []

    (bench.root / "text/text000.txt").rename(bench.root / "text/renamed.txt")
    (bench.root / "text/text001.txt").unlink()
    bench.build("memmaps")
    paths = {place.path for place in origins(stored(bench, "lm/resid", "all"))}
    assert paths == {path.name for path in (bench.root / "text").iterdir()}
    assert bench.manifest("shards/lm")["work"]["computed"] == 0
    assert loads == ["float32"]


@pytest.mark.parametrize("settings", [{}, {"keep_shards": False}, {"max_rows": 700, "sample_positions": 20}])
def test_an_incremental_build_equals_a_clean_one(bench, lm, settings):
    lm |= {"dtype": "float32", **settings}
    bench.build("memmaps")
    tiny.write_texts(bench.root / "text", [20, 21], size=400)
    (bench.root / "text/text002.txt").write_text(tiny.prose(22, 400))
    (bench.root / "text/text003.txt").unlink()
    bench.build("memmaps")
    incremental = snapshot(bench)
    if "max_rows" not in settings:
        new = [place for split in incremental[2] for place in split if place.path[4:7] in ("020", "021", "002")]
        assert bench.manifest("shards/lm")["work"]["computed"] == len(new) > 0
    assert_same(incremental, clean_snapshot(bench))


def test_raising_max_rows_computes_only_the_difference(bench, lm):
    lm |= {"dtype": "float32", "max_rows": 600}
    bench.build("memmaps")
    before = [stored(bench, "lm/resid", split) for split in ("train", "val")]
    assert [len(rows) for rows in before] == [450, 150]
    cut_short = sum(len(rows) - rows.unit_starts[-2] for rows in before)
    lm["max_rows"] = 1000
    bench.build("memmaps")
    assert sum(bench.manifest("memmaps/lm/resid")["counts"].values()) == 1000
    assert 400 <= bench.manifest("shards/lm")["work"]["computed"] <= 400 + cut_short
    torch.testing.assert_close(stored(bench, "lm/resid")[:450], before[0][:], atol=1e-4, rtol=1e-4)
    assert_same(snapshot(bench), clean_snapshot(bench))


def test_adding_a_site_or_a_resolution_retrains_nothing(image_bench, loads):
    image_bench.settings["saes"]["s"]["rows"] = 256
    image_bench.build("saes")
    image_bench.settings["datasets"]["images"]["resolutions"] = [16, 32, 8]
    assert image_bench.build("saes") == ["datasets/images", "shards/vit"]
    assert len(loads) == 1
    image_bench.settings["activations"]["vit"]["sites"]["early"] = "encoder.layer.0"
    assert image_bench.build("saes") == ["shards/vit", "memmaps/vit/early"]


def test_a_changed_model_rebuilds_its_rows_and_not_the_dataset(bench, lm):
    lm["model"] = tiny.save_gpt2(bench.root / "model")
    bench.build("memmaps")
    before = stored(bench, "lm/resid")
    tiny.save_gpt2(bench.root / "model", seed=1)
    assert bench.build("memmaps") == ["shards/lm", "memmaps/lm/resid"]
    assert bench.manifest("shards/lm")["work"]["reused"] == 0
    assert (stored(bench, "lm/resid")[:] != before[:]).any(1).all()


def test_two_devices_and_another_batch_size_give_the_same_rows(bench, lm, loads):
    lm |= {"dtype": "float32", "devices": 2, "batch_size": 1}
    bench.build("memmaps")
    assert len(loads) == 2
    shared = snapshot(bench)
    lm |= {"devices": 1, "batch_size": 64}
    assert bench.build("memmaps") == []
    assert_same(shared, clean_snapshot(bench))


def test_without_shards_only_the_memmaps_hold_rows(bench, lm, loads):
    lm |= {"dtype": "float32", "keep_shards": False}
    bench.build("memmaps")
    assert [path.name for path in (bench.store / "shards/lm").iterdir()] == ["manifest.json"]
    assert not list(bench.store.rglob("*tar"))
    with pytest.raises(StoreError, match="keep_shards: false"):
        ShardLoader(bench.store / "shards/lm")
    direct = snapshot(bench)

    next((bench.store / "memmaps/lm/resid/val").iterdir()).unlink()
    assert bench.build("memmaps") == ["memmaps/lm/resid"]
    assert len(loads) == 2
    assert bench.manifest("memmaps/lm/resid")["work"] == {"computed": len(direct[0][1]), "reused": len(direct[0][0])}
    assert_same(direct, snapshot(bench))

    lm["keep_shards"] = True
    assert_same(direct, clean_snapshot(bench))


def test_shards_can_be_dropped_later_without_harvesting(bench, lm, loads):
    bench.build("memmaps")
    lm["keep_shards"] = False
    bench.build("memmaps")
    assert len(loads) == 1
    assert not list(bench.store.rglob("*tar"))


@pytest.mark.parametrize("written", [3, 4, 9])
def test_a_resumed_harvest_runs_the_batches_of_an_uninterrupted_one(bench, lm, monkeypatch, written):
    bench.settings["segment_mb"] = 0.002
    lm["batch_size"] = 16
    groups = []
    compute = run._compute

    def recorded(batcher, adapter, missing, group, *more):
        groups.append(group)
        return compute(batcher, adapter, missing, group, *more)

    monkeypatch.setattr(run, "_compute", recorded)
    bench.build("memmaps")
    whole = list(groups)
    clean = snapshot(bench)[0]
    assert max(map(len, whole)) > 1

    shutil.rmtree(bench.store)
    bench.build("datasets")
    add = SegmentSink.add
    calls = itertools.count()

    def interrupted(sink, *arguments):
        if next(calls) == written:
            raise KeyboardInterrupt
        add(sink, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SegmentSink, "add", interrupted)
        with pytest.raises(KeyboardInterrupt):
            bench.build("shards")
    groups.clear()
    bench.build("memmaps")
    assert bench.manifest("shards/lm")["work"]["reused"] > 0
    assert groups
    assert all(group in whole for group in groups)
    torch.testing.assert_close(snapshot(bench)[0], clean, atol=0, rtol=0)
