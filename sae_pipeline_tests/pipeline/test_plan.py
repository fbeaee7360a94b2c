import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from sae_pipeline.datasets import sampling
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline import disk, printout
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.errors import StoreError
from sae_pipeline.models import timing
from sae_pipeline_tests.orchestration.projects import PIXEL_KEYS, stamps, with_pixels
from testbed import tiny


def reasons(bench):
    plan = make_plan(bench.pipeline())
    assert plan.errors == {}
    return plan.reasons


def test_the_plan_names_what_a_build_then_builds_and_writes_nothing(bench):
    assert reasons(with_pixels(bench)) == dict.fromkeys(PIXEL_KEYS, "not built yet")
    assert not bench.store.exists()
    bench.build()
    assert reasons(bench) == {}

    bench.settings["saes"]["s"]["k"] = 3
    assert reasons(bench) == {"saes/s": "k changed from 4 to 3"} | dict.fromkeys(PIXEL_KEYS[5:], "downstream of saes/s")

    tiny.write_images(bench.root / "images", [50])
    before, planned = stamps(bench.store), reasons(bench)
    assert stamps(bench.store) == before
    assert planned["files/images"] == "raw files changed"
    assert planned["saes/s"] == "downstream of files/images, and its own settings changed"
    assert bench.build() == list(planned)


def test_a_touched_file_changes_nothing(bench):
    with_pixels(bench).settings.pop("saes")
    bench.build()
    (bench.root / "images/red/image000.png").touch()
    assert reasons(bench) == {}


def test_changed_weights_rebuild_the_harvest_and_not_the_dataset(text_bench, tmp_path):
    text_bench.settings["activations"]["lm"]["model"] = tiny.save_gpt2(tmp_path / "model")
    del text_bench.settings["saes"]
    text_bench.build()
    tiny.save_gpt2(tmp_path / "model", seed=1)
    assert reasons(text_bench) == {"shards/lm": "model changed", "memmaps/lm/resid": "downstream of shards/lm"}


def test_lost_rows_that_were_not_kept_as_shards_are_harvested_again(bench):
    with_pixels(bench).settings["activations"]["px"]["keep_shards"] = False
    bench.build("saes")
    assert [path.name for path in (bench.store / "shards/px").iterdir()] == ["manifest.json"]
    assert list(reasons(bench)) == PIXEL_KEYS[5:]
    next((bench.store / "memmaps/px/patches/train").glob("*.npy")).unlink()
    assert list(reasons(bench)) == ["memmaps/px/patches", *PIXEL_KEYS[5:]]
    assert bench.build("saes") == ["memmaps/px/patches"]
    assert list(reasons(bench)) == PIXEL_KEYS[5:]


@pytest.mark.parametrize(("fixture", "key"), [("text_bench", "lm/resid"), ("image_bench", "vit/late")])
def test_estimates_are_near_what_is_then_built(request, fixture, key):
    bench = request.getfixturevalue(fixture)
    rows, size, *_ = make_plan(bench.pipeline()).estimates()[f"memmaps/{key}"]
    bench.build("memmaps")
    manifest = bench.manifest(f"memmaps/{key}")
    assert 0.5 < rows / sum(manifest["counts"].values()) < 2
    assert 0.5 < size / sum(file["size"] for file in manifest["files"].values()) < 2


@pytest.mark.parametrize("file", ["chat_template.jinja", "additional_chat_templates/tools.jinja"])
def test_an_edited_chat_template_changes_its_identity_and_leaves_plain_text_alone(text_bench, tmp_path, file):
    folder = tiny.save_gpt2(tmp_path / "model")
    text_bench.settings["datasets"]["text"]["tokenizer"] = text_bench.settings["activations"]["lm"]["model"] = folder
    del text_bench.settings["saes"]
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("{{ messages }}")
    text_bench.build()
    before = Identities.under(text_bench.root).chat_template(str(folder), None, "")
    (folder / file).write_text("{{ messages[0] }}")
    assert Identities.under(text_bench.root).chat_template(str(folder), None, "") != before
    assert reasons(text_bench) == {}


def test_widths_come_from_the_model_and_a_module_that_it_lacks_is_an_error(text_bench):
    sites = text_bench.settings["activations"]["lm"]["sites"]
    sites["wide"] = "transformer.h.0.mlp.c_fc"
    assert make_plan(text_bench.pipeline()).estimates()["memmaps/lm/wide"].width == 128
    sites["wide"] = "transformer.h.9"
    (plan := make_plan(text_bench.pipeline())).estimates()
    assert "has no module 'transformer.h.9'" in plan.errors["shards/lm"]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet"])
def test_measuring_gives_the_tokens_and_the_disk_and_writes_nothing(text_bench, monkeypatch, name, cache):
    texts, path = [tiny.prose(seed, 2000) for seed in range(300)], text_bench.root / name
    if name == "a.parquet":
        parquet.write_table(pyarrow.table({"text": texts}), path)
    else:
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        path.write_bytes("".join(texts).encode() if name == "a.txt" else gzip.compress(lines.encode()))
    monkeypatch.setattr(sampling, "_BYTES_READ", 3000)
    monkeypatch.setattr(timing, "seconds_each", lambda work, *_: (work(), 0.5)[1])
    monkeypatch.setattr("sae_pipeline.dictionary.training.timing.seconds_each", timing.seconds_each)
    text_bench.settings["datasets"]["text"]["path"] = name
    text_bench.settings["activations"]["lm"] |= {"cache": cache, "max_val_rows": 9000}
    estimates = make_plan(text_bench.pipeline()).estimates(measure=True)
    assert not text_bench.store.exists()
    assert estimates["saes/s"].seconds > 8192 / 128 * 0.5
    text_bench.build("memmaps")
    tokens = text_bench.manifest("datasets/text")["details"]["tokens"]
    assert estimates["datasets/text"].tokens == pytest.approx(tokens, rel=0.15 if "gz" in name else 0.05)
    assert estimates["memmaps/lm/resid"].rows == pytest.approx(
        sum(text_bench.manifest("memmaps/lm/resid")["counts"].values()), rel=0.15
    )


def test_a_build_that_the_disk_cannot_hold_names_the_setting(text_bench, monkeypatch):
    monkeypatch.setattr(disk, "free_disk", lambda plan: 100_000)
    plan = make_plan(text_bench.pipeline())
    assert "Device memory: about" in "".join(printout.plan_lines(plan, plan.estimates()))
    with pytest.raises(StoreError, match=r"activations\.lm takes the most: set `cache: false`"):
        disk.check_disk(plan, plan.estimates(), plan.reasons)


def test_finished_work_of_an_interrupted_build_needs_no_more_room(text_bench, monkeypatch):
    plan = make_plan(text_bench.pipeline())
    estimates, key = plan.estimates(), "shards/lm"
    monkeypatch.setattr(disk, "free_disk", lambda plan: estimates[key].size // 2)
    with pytest.raises(StoreError, match="The build needs about"):
        disk.check_disk(plan, estimates, [key])
    (work := plan.pipeline.store.work(key)).mkdir(parents=True)
    (work / "segment").write_bytes(bytes(estimates[key].size * 3 // 4))
    disk.check_disk(plan, estimates, [key])
