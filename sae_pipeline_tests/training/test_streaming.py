"""`cache: false`: the model runs during training, once for all the SAEs of a set."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel

from sae_pipeline import build, load_sae, open_activations, open_dataset
from sae_pipeline.activations.batches.streamed_rows import StreamedRows
from sae_pipeline.activations.details import RowFormat
from sae_pipeline.activations.harvest.streaming import Rounds
from sae_pipeline.activations.storage.stream import Stream, item_order
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.dictionary.footprint import Footprint, passes, together
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.pipeline.runner import run_step
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DeviceMemoryError, PipelineError
from sae_pipeline.models.transformer import TextModel
from sae_pipeline_tests.models import zoo
from testbed import tiny

SAE = {"latents": 32, "k": 4, "rows": 4096, "batch_size": 96, "eval_items": 2, "report_rows": 256}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture
def lm(text_bench):
    """The settings of a streamed set with two layers, and the SAEs `s__layer0` and `s__layer1`."""
    harvest = text_bench.settings["activations"]["lm"]
    harvest |= {"cache": False, "layers": "0-1", "sites": {"resid": "transformer.h.*"}}
    harvest |= {"sample_rows": 512, "round_rows": 1024, "max_val_rows": 512}
    text_bench.settings["saes"] = {"s": {"data": "lm/resid", **SAE}}
    return harvest


@pytest.fixture
def rounds(monkeypatch):
    """The span and the sites of each round that is computed."""
    seen, spans, load, compute = [], [], Rounds.load, Rounds.compute

    def noting(self, adapter, sites, *rest):
        seen.append((spans.pop(), sorted(sites)))
        return compute(self, adapter, sites, *rest)

    monkeypatch.setattr(Rounds, "load", lambda self, span, *rest: spans.append(span) or load(self, span, *rest))
    monkeypatch.setattr(Rounds, "compute", noting)
    return seen


def weights(bench):
    return {path.parent.name: path.read_bytes() for path in bench.store.glob("saes/*/sae_weights.safetensors")}


def from_nothing(bench):
    shutil.rmtree(bench.store)
    bench.build("saes")
    return weights(bench)


@seeded
@given(st.integers(1, 400), st.integers(0, 9))
def test_the_order_is_a_permutation_and_any_stretch_of_it_is_spread(total, seed):
    order = item_order(total, seed, 0, total)
    assert sorted(order) == list(range(total))
    assert item_order(total, seed, total // 2, total).tolist() == order[total // 2 :].tolist()
    assert np.diff(np.sort(item_order(1000 * total, seed, 77, 177))).max() < 0.04 * 1000 * total


@seeded
@given(st.lists(st.integers(0, 12), min_size=1, max_size=5).filter(any), st.integers(1, 20), st.integers(0, 9))
def test_rows_leave_once_per_visit_and_any_position_resumes(sizes, quota, stop):
    def batches(rows, count):
        for _ in range(count):
            while rows.held < quota:
                rows.let_go()
                rows.receive(100 * rows.next_visit + torch.arange(sizes[rows.next_visit % len(sizes)]))
            yield rows.take(quota).tolist()

    whole, first, second = (StreamedRows(Stream("", None, 1, 1, 1, 0), [3]) for _ in range(3))
    expected, head = list(batches(whole, 10)), list(batches(first, stop))
    second.position.copy_(first.position)
    assert head + list(batches(second, 10 - stop)) == expected
    taken, last = [row for batch in expected for row in batch], expected[-1][-1] // 100
    complete = [100 * visit + at for visit in range(last) for at in range(sizes[visit % len(sizes)])]
    assert sorted(taken)[: len(complete)] == complete


def test_an_epoch_has_each_row_once_well_mixed_and_the_model_stops_early(text_bench, lm, gpt2, monkeypatch, rounds):
    text_bench.settings["saes"] = {"s": {"data": "lm/resid_1", "latents": 8, "k": 1, "epochs": 1, "batch_size": 64}}
    lm["dtype"], seen, step = "float32", [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batches: (seen.extend(batches), step(self, seen[-1:])))
    run = TextModel.run

    def never_the_last_layer(self, items):
        with self.find("transformer.h.2").register_forward_pre_hook(lambda *_: pytest.fail("It went on")):
            return run(self, items)

    monkeypatch.setattr(TextModel, "run", never_the_last_layer)
    text_bench.build("saes")
    model, windows = AutoModel.from_pretrained(gpt2), open_dataset(text_bench.store / "datasets/text")
    with torch.no_grad():
        parts = [model(ids[None], output_hidden_states=True).hidden_states[2][0, 1:] for ids in windows]
    expected, files = (
        torch.cat(parts),
        np.repeat([windows.origin(n).path for n in range(len(parts))], list(map(len, parts))),
    )
    found = torch.cat(seen)
    assert 0 <= len(expected) - len(found) < 64
    assert len(rounds) == len({span for span, _ in rounds})
    direction = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    left = iter((expected @ direction).sort().values.tolist())
    assert all(any(abs(ours - each) < 2e-3 for each in left) for ours in (found @ direction).sort().values.tolist())
    assert min(len(set(files[torch.cdist(batch, expected).argmin(1)])) for batch in seen[:9]) >= len(set(files)) - 2


def test_one_pass_serves_every_layer_and_variant_and_company_changes_no_weight(text_bench, lm, rounds):
    text_bench.settings["saes"]["s"]["sweep"] = {"batch_size": [96, 50]}
    text_bench.build()
    assert rounds == [((at, at + 32), ["lm/resid_0", "lm/resid_1"]) for at in range(0, 160, 32)]
    assert len(text_bench.pipeline().steps["saes/s__layer0__batch_size96"]) == 4
    assert "4 dictionaries at 2 layers" in (text_bench.store / "reports/s/index.html").read_text()
    assert text_bench.manifest("memmaps/lm/resid_1")["counts"] == {"train": 512, "val": 512}
    assert len(open_activations(text_bench.store / "memmaps/lm/resid_1").unit_starts) > 6
    together = weights(text_bench)
    lm["layers"], text_bench.settings["saes"] = 1, {"alone": {"data": "lm/resid_1", **SAE, "batch_size": 50}}
    assert from_nothing(text_bench) == {"alone": together["s__layer1__batch_size50"]}


def test_a_selection_and_a_new_layer_train_only_themselves(text_bench, lm, rounds):
    text_bench.write()
    build(text_bench.file, "*saes/s__layer1")
    assert (list(weights(text_bench)), {tuple(sites) for _, sites in rounds}) == (["s__layer1"], {("lm/resid_1",)})
    lm["layers"] = "0-2"
    assert [key for key in text_bench.build("saes") if key.startswith("saes/")] == ["saes/s__layer0", "saes/s__layer2"]


@pytest.mark.parametrize("steps", [1, 30, 55])
def test_an_interrupted_pass_resumes_to_the_same_bytes_and_repeats_one_round(
    text_bench, lm, rounds, monkeypatch, steps
):
    text_bench.settings["saes"]["s"] |= {"rows": 20_000, "batch_size": 400, "accumulate": 1}
    text_bench.build("saes")
    clean, needed, left, step = weights(text_bench), len(rounds), iter(range(steps)), Trainer.step
    rounds.clear()
    with monkeypatch.context() as patch:

        def stopping(self, batches):
            if next(left, None) is None:
                raise KeyboardInterrupt
            step(self, batches)

        patch.setattr(Trainer, "step", stopping)
        with pytest.raises(KeyboardInterrupt):
            from_nothing(text_bench)
    text_bench.build("saes")
    assert weights(text_bench) == clean
    assert text_bench.manifest("saes/s__layer0")["details"]["training"]["resumed_from_step"] > 0
    assert len(rounds) <= needed + 2  # a batch may begin in one round and end in the next


def test_one_that_fails_leaves_the_others_to_finish(text_bench, lm):
    (text_bench.root / "broken.py").write_text(
        "from sae_pipeline import Sae\n\nclass Broken(Sae):\n    def activate(self, pre):\n        return 1 / 0\n"
    )
    saes = text_bench.settings["saes"]
    saes["wild"] = {"data": "lm/resid_0", **SAE, "lr": 1e30}
    saes["broken"] = {"data": "lm/resid_0", **SAE, "architecture": "broken:Broken"}
    text_bench.write()
    with pytest.raises(PipelineError, match=r"(?s)(?=.*saes\.wild: .*non-finite)(?=.*saes\.broken: ZeroDivisionError)"):
        build(text_bench.file)
    assert sorted(weights(text_bench)) == ["s__layer0", "s__layer1"]
    assert (text_bench.store / "reports/s/index.html").exists()


def test_saes_that_do_not_fit_together_take_as_few_passes_as_fit(text_bench, lm, rounds, caplog):
    lm["layers"] = "0-2"
    text_bench.build("saes")
    expected, project = weights(text_bench), text_bench.write()
    details = {site: text_bench.manifest(f"memmaps/{site}")["details"] for site in ("lm/resid_0", "lm/resid_1")}
    sizes = {site: RowFormat.model_validate(each).size() for site, each in details.items()}
    two = {name: Footprint.of(project.saes["s__layer0"], {name: size}, False) for name, size in sizes.items()}
    assert len(passes(two, 1, together(two))) == 2  # a device is never filled to the brim
    text_bench.settings["compute"] = {"device_memory_gb": (together(two) + 1) / 0.85e9}
    rounds.clear()
    assert from_nothing(text_bench) == expected
    assert [len(sites) for span, sites in rounds if span[0] == 0] == [2, 1]
    assert "so they train in 2 passes" in caplog.text
    text_bench.settings["saes"]["s"]["latents"] = 10**6
    with pytest.raises(DeviceMemoryError, match=r"saes\.s__layer0 needs about .* Lower `latents`"):
        from_nothing(text_bench)
    assert not (text_bench.store / "shards/lm").exists()


def test_running_out_of_memory_halves_the_models_batch(text_bench, lm, monkeypatch, caplog):
    text_bench.build("saes")
    expected, run = load_sae(text_bench.store / "saes/s__layer1").W_dec, TextModel.run

    def small_device(self, items):
        if len(items) > 10:
            raise torch.OutOfMemoryError
        return run(self, items)

    monkeypatch.setattr(TextModel, "run", small_device)
    from_nothing(text_bench)
    assert "out of device memory, so `batch_size` is now 8" in caplog.text
    torch.testing.assert_close(load_sae(text_bench.store / "saes/s__layer1").W_dec, expected, atol=0.02, rtol=0)


def test_every_architecture_and_a_mixture_with_stored_rows(text_bench, lm, gpt2):
    sets, saes = text_bench.settings["activations"], text_bench.settings["saes"]
    sets["stored"] = {"dataset": "text", "model": gpt2, "sites": {"x": "transformer.h.2"}, "max_rows": 600}
    saes["s"] |= {"data": {"lm/resid": 64, "stored/x": 32}}
    saes["each"] = {"data": "lm/resid_1", **SAE, "sweep": {"architecture": list(ARCHITECTURES)}}
    text_bench.build("saes")
    assert all(text_bench.manifest(f"saes/{name}")["details"]["metrics"]["fvu"] < 1 for name in weights(text_bench))
    metrics = text_bench.materialize("evals/s__layer1").artifact.folder / "metrics.json"
    assert sorted(json.loads(metrics.read_text())["sources"]) == ["lm/resid_1", "stored/x"]


@pytest.mark.parametrize("kind", ["chat", "images", "noised", "prompts"])
def test_other_kinds_stream_the_rows_that_caching_stores(bench, kind, monkeypatch):
    dataset, data = (
        {"kind": kind.replace("noised", "images"), "path": "data", "val_fraction": 0.25},
        bench.root / "data",
    )
    harvest = {"dataset": "data", "model": "model", "dtype": "float32"}
    if kind == "chat":
        tiny.save_chat_model(bench.root / "model")
        dataset |= {"path": "data.jsonl", "context": 128}
        data.with_suffix(".jsonl").write_text(
            "\n".join(json.dumps({"messages": tiny.conversation(n)}) for n in range(20))
        )
        harvest |= {"roles": "assistant", "sites": {"a": "transformer.h.0"}}
    elif kind == "prompts":
        zoo.save_text_to_image(bench.root / "model")
        data.write_text("\n".join(tiny.prose(seed, 1)[:20] for seed in range(6)))
        harvest |= {"inference_steps": 2, "sites": {"a": "mid_block"}}
    else:
        tiny.write_images(data, range(12))
        (zoo.save_resnet if kind == "images" else zoo.save_unet)(bench.root / "model")
        dataset["resolutions"] = [32 if kind == "images" else 8]
        sites = {"a": "encoder.stages.1", "b": "encoder.stages.0"}
        harvest |= {"sites": sites} if kind == "images" else {"timesteps": [5, 50], "sites": {"a": "mid_block"}}
    streamed = harvest | {"cache": False, "sample_rows": 40, "round_rows": 200}
    sae = {"data": "streamed/a", "latents": 8, "k": 2, "epochs": 1, "batch_size": 1, "eval_items": 1, "report_rows": 32}
    bench.settings = {
        "datasets": {"data": dataset},
        "activations": {"cached": harvest, "streamed": streamed},
        "saes": {"s": sae},
    }
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batches: (seen.extend(batches), step(self, seen[-1:])))
    bench.build()
    found, expected = torch.cat(seen), open_activations(bench.store / "memmaps/cached/a")[:]
    torch.testing.assert_close(found.sort(0).values, expected.sort(0).values, atol=1e-3, rtol=1e-3)


def test_max_rows_and_new_data(text_bench, lm, rounds):
    lm["max_rows"] = 2000
    text_bench.build("saes")
    assert text_bench.manifest("saes/s__layer0")["counts"] == {"train": 1500, "val": 500}
    assert {span for span, _ in rounds} == {(0, 32), (32, rounds[1][0][1])}
    before = weights(text_bench)
    (text_bench.root / "text/text000.txt").rename(text_bench.root / "text/renamed.txt")
    assert not [key for key in text_bench.build("saes") if key.startswith("saes/")]
    tiny.write_texts(text_bench.root / "text", range(50, 55))
    text_bench.build("saes")
    assert weights(text_bench) != before


@pytest.mark.slow
def test_saes_are_spread_over_devices_and_get_the_same_weights(text_bench, lm, monkeypatch, caplog):
    lm |= {"layers": "0-2", "batch_size": 8}
    text_bench.build("saes")
    alone = {name: load_sae(text_bench.store / "saes" / name).W_dec for name in weights(text_bench)}
    text_bench.settings["saes"]["s"]["devices"] = 2
    text_bench.settings["saes"]["wild"] = {"data": "lm/resid_0", **SAE, "lr": 1e30}
    caplog.set_level("INFO")
    observed, pipeline = set(), text_bench.pipeline()
    runtime = Runtime(force=True, observe_asset=lambda key, point: observed.add(key))
    with pytest.raises(PipelineError, match=r"saes\.wild: .*non-finite"):
        run_step(pipeline, [node.key for node in pipeline.steps["saes/s__layer0"]], runtime)
    assert caplog.text.count("Loading") == 2
    assert observed >= {f"saes/{name}" for name in alone}
    for name, expected in alone.items():
        assert text_bench.manifest(f"saes/{name}")["work"]["reused"] == 0
        torch.testing.assert_close(load_sae(text_bench.store / "saes" / name).W_dec, expected, atol=1e-4, rtol=1e-4)
