"""A trained SAE is hard to lose."""

import re
import shutil
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_features
from sae_pipeline.cli import app
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.pipeline.maintenance import collect_garbage
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DataError, StoreError, TrainingError
from sae_pipeline_tests.labels import endpoint
from sae_pipeline_tests.orchestration.projects import flip_a_byte
from testbed import tiny

ROWS = tiny.planted_rows(10240, features=48)[0]
OTHER_ROWS = tiny.planted_rows(3072, features=24, seed=1)[0]


def command(bench, *arguments):
    return CliRunner().invoke(app, [*arguments, "-p", str(bench.file)], catch_exceptions=False).output


def weights(bench, name="s"):
    return (bench.store / f"saes/{name}/sae_weights.safetensors").read_bytes()


def latents(bench, name="s"):
    return pd.read_parquet(bench.store / f"saes/{name}/latents.parquet")


def save(bench, *parts):
    np.save(bench.root / "rows.npy", np.concatenate(parts))


@contextmanager
def interrupted_at(step, monkeypatch):
    take = Trainer.step

    def stop(trainer, batches):
        if trainer.steps_done == step:
            raise KeyboardInterrupt
        take(trainer, batches)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Trainer, "step", stop)
        yield


@pytest.fixture
def continued(array_bench):
    """An SAE that has had one update, and so cannot be trained again from today's rows."""
    array_bench.settings["saes"]["s"]["on_new_data"] = "continue"
    for rows in (8192, 9000):
        save(array_bench, ROWS[:rows])
        array_bench.build("saes")
    return array_bench


@pytest.fixture
def paid(text_bench, monkeypatch):
    """A continued SAE with a person's label and a chat model's, and that model's server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with endpoint.served() as server:
        own = {"latents": 16, "rows": 4096, "on_new_data": "continue", "labels": {"url": server.url, "model": "mock"}}
        text_bench.settings["saes"]["s"] |= own
        text_bench.build("saes")
        tiny.write_texts(text_bench.root / "text", [20, 21])
        text_bench.build("labels")
        (text_bench.root / "s.labels.yaml").write_text("3: mine\n")
        text_bench.build("labels")
        yield text_bench, server


def labels(bench, name="s"):
    return [(each.id, each.label, each.by) for each in open_features(bench.store / f"features/{name}")]


def test_undoing_an_edit_brings_the_version_back_with_its_labels(paid):
    bench, server = paid
    before = weights(bench), labels(bench)
    for k in (2, 3):
        bench.settings["saes"]["s"]["k"] = k
        bench.build("labels")
    collect_garbage(bench.pipeline())
    server.prompts.clear()
    bench.settings["saes"]["s"]["k"] = 4
    bench.build("labels")
    assert (weights(bench), labels(bench), server.prompts) == (*before, [])
    assert bench.manifest("saes/s")["work"]["computed"] == 0


def test_a_renamed_sae_keeps_its_weights_and_labels_also_through_gc(paid):
    bench, server = paid
    before = weights(bench), labels(bench)
    bench.settings["saes"]["better"] = bench.settings["saes"].pop("s")
    (bench.root / "s.labels.yaml").rename(bench.root / "better.labels.yaml")
    collect_garbage(bench.pipeline())
    server.prompts.clear()
    bench.build("labels")
    assert (weights(bench, "better"), labels(bench, "better"), server.prompts) == (*before, [])
    collect_garbage(bench.pipeline(), checkpoints=True)
    assert [path.name for path in bench.store.glob(".versions/labels/*")] == ["better"]


@pytest.mark.parametrize("how", ["undone", "renamed"])
def test_it_continues_from_that_version_if_the_data_has_grown_meanwhile(continued, how):
    ids, name = latents(continued).id, "s" if how == "undone" else "t"
    if how == "undone":
        continued.settings["saes"]["s"]["k"] = 2
        continued.build("saes")
    continued.settings["saes"] = {name: continued.settings["saes"]["s"] | {"k": 3}}
    save(continued, ROWS[:9400])
    continued.build("saes")
    assert load_sae(continued.store / f"saes/{name}").metadata["lineage"]["update"] == 2
    assert (latents(continued, name).id == ids).mean() > 0.9


def test_copies_push_no_training_out(array_bench):
    array_bench.settings["saes"]["s"] |= {"keep_checkpoints": 2, "rows": 512}
    for k in (1, 2, 3, 2, 3, 2, 3):
        array_bench.settings["saes"]["s"]["k"] = k
        array_bench.build("saes")
    array_bench.materialize("saes/s", Runtime(force=True))
    collect_garbage(array_bench.pipeline())
    assert {load_sae(path).k for path in array_bench.store.glob(".versions/saes/s/*")} == {1, 2, 3}


def test_status_lists_each_training_once(continued):
    for k in (2, 3):
        continued.settings["saes"]["s"]["k"] = k
        continued.build("saes")
    continued.settings["saes"]["later"] = {"data": "rows/x"}
    continued.write()
    lines = command(continued, "status").splitlines()
    pattern = r"  \d{20}-\w{4}  \d{4}-\d\d-\d\d \d\d:\d\d  (\w+) +FVU ([\d.]+) +[\d.]+ kB  "
    pattern += r"architecture topk, latents 64, k (\d)(.*)"
    rows = [re.fullmatch(pattern, line).groups() for line in lines[1:4]]
    assert [(how, k, marks) for how, _, k, marks in rows] == [
        ("continued", "3", "  (current)"),
        ("trained", "2", ""),
        ("trained", "3", ""),
    ]
    assert float(rows[0][1]) == pytest.approx(continued.manifest("saes/s")["details"]["metrics"]["fvu"], abs=1e-3)
    assert lines[5:7] == ["later", "  not trained yet"]
    sizes = {path.stat().st_ino: path.stat().st_size for path in continued.store.glob(".versions/**/*.*")}
    assert float(re.search(r"takes ([\d.]+) kB", lines[-1])[1]) == pytest.approx(sum(sizes.values()) / 1e3, abs=0.1)


def test_a_restored_version_stays_until_the_data_changes_and_then_continues(continued):
    update, first = weights(continued), min(continued.store.glob(".versions/saes/s/*"))
    assert first.name in command(continued, "restore", "s")
    restored = weights(continued)
    assert restored != update
    continued.build("evals")
    assert (weights(continued), continued.build("evals")) == (restored, [])
    save(continued, ROWS[:9400])
    continued.build("saes")
    lineage = load_sae(continued.store / "saes/s").metadata["lineage"]
    assert lineage["update"] == 1
    assert lineage["new_fraction"] == pytest.approx(1 - 8192 / 9400, abs=0.03)


def test_restoring_other_settings_says_what_to_put_back(continued):
    wanted, name = weights(continued), (continued.store / "saes/s").resolve().name
    with pytest.raises(StoreError, match="has no version 'nope'"):
        command(continued, "restore", "s", "--version", "nope")
    for k in (1, 2):
        continued.settings["saes"]["s"]["k"] = k
        continued.build("saes")
    assert "go back to its settings there: `k: 3`" in command(continued, "restore", "s", "--version", name)
    assert weights(continued) == wanted
    continued.settings["saes"]["s"]["k"] = 3
    assert continued.build("saes") == []


def test_a_second_restore_goes_further_back(continued):
    first = load_sae(min(continued.store.glob(".versions/saes/s/*"))).W_dec
    save(continued, ROWS[:9400])
    continued.build("saes")
    for _ in range(2):
        command(continued, "restore", "s")
    assert load_sae(continued.store / "saes/s").W_dec.equal(first)
    with pytest.raises(StoreError, match="has no earlier training"):
        command(continued, "restore", "s")


def test_restoring_while_new_data_waits_says_so(continued):
    save(continued, ROWS[:9400])
    assert "the next build would train again" in command(continued, "restore", "s")


@pytest.fixture
def two_layers(text_bench):
    """Its SAE was trained on layer 0, and then on layer 1. `trained` has the weights of each."""
    text_bench.settings["saes"]["s"] |= {"rows": 1024, "on_new_data": "continue"}
    text_bench.trained = []
    for layer in (0, 1):
        text_bench.settings["activations"]["lm"]["sites"] = {"resid": f"transformer.h.{layer}"}
        text_bench.build("saes")
        text_bench.trained.append(text_bench.manifest("saes/s")["files"]["sae_weights.safetensors"]["digest"])
    return text_bench


def test_a_restored_version_is_never_taken_for_another_layers(two_layers):
    assert re.findall(r"site (\S+)", command(two_layers, "status")) == ["transformer.h.1", "transformer.h.0"]
    assert "site transformer.h.0), so the next build would replace it" in command(two_layers, "restore", "s")
    two_layers.build("saes")
    assert two_layers.manifest("saes/s")["files"]["sae_weights.safetensors"]["digest"] == two_layers.trained[1]


def test_going_back_to_a_layer_continues_from_that_layers_version(two_layers):
    two_layers.settings["activations"]["lm"]["sites"] = {"resid": "transformer.h.0"}
    tiny.write_texts(two_layers.root / "text", [20, 21])
    two_layers.build("saes")
    assert load_sae(two_layers.store / "saes/s").metadata["lineage"]["continues"] == two_layers.trained[0]


def test_a_renamed_sae_keeps_its_weights_while_its_old_name_is_used_again(continued):
    before, own = weights(continued), continued.settings["saes"]["s"]
    continued.settings["saes"] = {"s": own | {"k": 2}, "baseline": own}
    continued.build("saes")
    assert weights(continued, "baseline") == before != weights(continued)


def test_a_move_to_harder_data_is_no_fault(array_bench):
    array_bench.settings["saes"]["s"]["rows"] = 128 * 300
    array_bench.build("saes")
    np.save(array_bench.root / "real.npy", np.random.default_rng(0).normal(size=(8192, 32)).astype(np.float32))
    array_bench.settings["activations"]["rows"]["arrays"] = {"x": "real.npy"}
    assert "saes/s" in array_bench.build("saes")


def test_a_harmless_edit_long_before_excuses_no_lost_data(text_bench):
    text_bench.build("datasets")
    (text_bench.root / "text").rename(text_bench.root / "books")
    text_bench.settings["datasets"]["text"]["path"] = "books"
    assert text_bench.build("datasets") == []
    for file in sorted((text_bench.root / "books").iterdir())[2:]:
        file.unlink()
    with pytest.raises(DataError, match="has lost most of its data"):
        text_bench.build("datasets")


def test_a_dataset_that_lost_most_of_its_data_stops_the_build(text_bench):
    text_bench.build("datasets")
    before = text_bench.manifest("datasets/text")
    shutil.rmtree(text_bench.root / "text")
    tiny.write_texts(text_bench.root / "text", range(50, 54), size=100)
    with pytest.raises(DataError, match=r"datasets\.text has lost most of its data.*--force --select datasets/text"):
        text_bench.build()
    assert text_bench.manifest("datasets/text") == before
    text_bench.materialize("datasets/text", Runtime(force=True))
    assert text_bench.manifest("datasets/text")["details"]["files"] == 4


@pytest.mark.parametrize("edit", [{"max_tokens": 256}, {"include": "text00[12].txt"}])
def test_a_dataset_may_shrink_by_an_edit(text_bench, edit):
    text_bench.build("datasets")
    text_bench.settings["datasets"]["text"] |= edit
    assert "datasets/text" in text_bench.build("datasets")


def test_so_do_imported_rows(continued):
    save(continued, ROWS[:2000])
    with pytest.raises(DataError, match=r"activations\.rows has lost most .* 2,000 rows, and gave 9,000"):
        continued.build("saes")


@pytest.mark.parametrize("on_new_data", ["continue", "retrain"])
def test_a_far_worse_version_is_published_only_by_force(array_bench, on_new_data):
    array_bench.settings["saes"]["s"] |= {"on_new_data": on_new_data, "rows": 128 * 300}
    array_bench.build("saes")
    good = weights(array_bench)
    save(array_bench, np.random.default_rng(0).normal(size=(8192, 32)).astype(np.float32))
    for _ in range(2):
        with pytest.raises(TrainingError, match=r"saes\.s: the new version has an FVU of .* so that one stays"):
            array_bench.build("saes")
    assert weights(array_bench) == good
    array_bench.materialize("saes/s", Runtime(force=True))
    assert weights(array_bench) != good


def test_an_update_restarts_no_labelled_feature(array_bench, tmp_path):
    array_bench.settings["saes"]["s"] |= {"on_new_data": "continue", "rows": 128 * 400}
    save(array_bench, ROWS[:8192])
    array_bench.build("saes")
    ids, unlabelled = latents(array_bench).id, shutil.copytree(array_bench.root, tmp_path / "copy", symlinks=True)
    twin = type(array_bench)(unlabelled)
    twin.settings = array_bench.settings
    save(twin, ROWS[:8192], OTHER_ROWS)
    twin.build("saes")
    at_risk = np.flatnonzero(latents(twin).status == "reborn")[:4]
    assert len(at_risk) == 4
    (array_bench.root / "s.labels.yaml").write_text("".join(f"{number}: mine\n" for number in at_risk))
    save(array_bench, ROWS[:8192], OTHER_ROWS)
    array_bench.build("saes")
    after = latents(array_bench)
    assert (after.id[at_risk] == ids[at_risk]).all()
    assert (after.status == "reborn").sum() >= 4


def test_a_forced_training_resumes_and_outlives_gc(continued, monkeypatch):
    before, force = weights(continued), Runtime(force=True)
    with interrupted_at(50, monkeypatch):
        continued.materialize("saes/s", force)
    assert (continued.build("saes"), weights(continued)) == ([], before)
    assert "--force --select saes/s` resumes it" in make_plan(continued.pipeline()).notices[0]
    collect_garbage(continued.pipeline())
    continued.materialize("saes/s", force)
    resumed = weights(continued)
    assert continued.manifest("saes/s")["details"]["training"]["resumed_from_step"] == 50
    continued.materialize("saes/s", force)
    assert weights(continued) == resumed != before
    assert continued.manifest("saes/s")["details"]["training"]["resumed_from_step"] == 0


@pytest.mark.parametrize("file", ["state.safetensors", "sae_weights.safetensors", "state.json"])
def test_a_damaged_checkpoint_costs_only_itself(array_bench, monkeypatch, file):
    array_bench.settings["saes"]["s"]["checkpoint_every"] = 20
    with interrupted_at(60, monkeypatch):
        array_bench.build("saes")
    *earlier, last = sorted(array_bench.store.glob(".work/saes/s/*/checkpoints/step-*"))
    flip_a_byte(last / file)
    with interrupted_at(40, monkeypatch):
        array_bench.build("saes")
    assert [load_sae(each).metadata["step"] for each in earlier] == [20, 40]
    array_bench.build("saes")
    resumed = weights(array_bench)
    assert array_bench.manifest("saes/s")["details"]["training"]["resumed_from_step"] == 40
    array_bench.materialize("saes/s", Runtime(force=True))
    assert weights(array_bench) == resumed


def test_only_the_files_that_a_model_is_loaded_from_count(text_bench):
    model = tiny.save_gpt2(text_bench.root / "model")
    text_bench.settings["datasets"]["text"]["tokenizer"] = text_bench.settings["activations"]["lm"]["model"] = "model"
    text_bench.build("memmaps")
    for name in ("eval_results.json", "all_results.json", "notes.txt", "trainer_state.json", "training_args.bin"):
        (model / name).write_text("{}")
    tiny.save_gpt2(model / "checkpoint-500", seed=1)
    assert text_bench.build("memmaps") == []
    tiny.save_gpt2(model, seed=1)
    assert text_bench.build("memmaps") == ["shards/lm", "memmaps/lm/resid"]
