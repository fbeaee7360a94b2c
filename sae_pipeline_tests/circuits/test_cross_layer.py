"""Cross-layer transcoders: their training, their evaluation and their files."""

import gzip
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from sae_pipeline import PipelineError, load_sae, open_activations, open_dataset, open_features, trace
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.batch import Sparsity
from sae_pipeline.dictionary.training.cross_layer import CrossLayerTrainer
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.kernels.portable import Portable
from sae_pipeline_tests.circuits import random_sets
from sae_pipeline_tests.circuits.conftest import set_up_mlps
from sae_pipeline_tests.sae.foreign_files import write_tensors
from testbed import tiny

CLT = {"cross_layer": True}


def rows_of(bench, site, split="val"):
    """[rows, layers, width]"""
    return torch.stack([open_activations(bench.store / f"memmaps/lm/{site}_{at}", split)[:] for at in range(3)], 1)


def metrics_of(bench, name):
    return json.loads((bench.store / "evals" / name / "metrics.json").read_text())


@pytest.fixture
def trained():
    """A trainer some steps in, and its rows."""
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(1024, 48, generator=random) @ torch.randn(48, 48, generator=random) + torch.arange(48)
    rows *= torch.tensor([1, 3, 0.2, 5, 1, 0.5]).repeat_interleave(8)
    stats = Stats(rows.mean(0).double().numpy(), rows.var(0).double().numpy(), len(rows))
    config = Training(architecture="batchtopk", latents=24, k=3, skip=True, aux_weight=0)
    sample = Sample.of_one_source(rows, stats, 64, Wiring.cross_layer(3, 8))
    trainer = CrossLayerTrainer(config, Recipe.of(config, 8, 4096, 64), sample)
    for batch in rows.split(64):
        trainer.step([batch])
    return trainer, rows


def dense_step(trainer, rows):
    """In float64: each layer's weights, its error on the rows, and the loss."""
    weights, errors, written, loss = [], [], [], 0
    for number, layer in enumerate(trainer._layers):
        own = {name: each.detach().double().requires_grad_() for name, each in layer.sae.named_parameters()}
        normalizer = layer.batches.normalizer
        normalized = normalizer.normalized(layer.own_rows(rows))
        x = normalizer.inputs(normalized, torch.float32).double()
        pre = x @ own["encoder"].T + own["b_enc"]
        codes = pre.relu() * (pre >= pre.flatten().topk(3 * len(rows)).values[-1])
        written.append((codes @ own["W_dec"]).view(len(rows), -1, 8))
        predicted = sum(each[:, number - at] for at, each in enumerate(written)) + x @ own["W_skip"].T + own["b_dec"]
        errors.append(predicted - normalized[:, 8:])
        parts = layer.own_rows(rows).split(64)
        row_weights = torch.cat([layer.batches.make(part, Sparsity(torch.zeros(())))[0].weights for part in parts])
        loss = loss + errors[-1].square().sum(1) @ row_weights.double() / 3
        weights.append(own)
    return weights, errors, loss


def test_its_gradients_are_those_of_dense_autograd(trained):
    trainer, rows = trained
    weights, _, loss = dense_step(trainer, rows[:64])
    loss.backward()
    assert float(trainer._add_gradients(rows[:64], 3, 1.0)[0]) == pytest.approx(loss.item(), rel=1e-5)
    for layer, own in zip(trainer._layers, weights, strict=True):
        for name, expected in own.items():
            formed = Portable().formed(layer.optimizer._take(name), expected.detach().float())
            torch.testing.assert_close(formed.view_as(expected).double(), expected.grad, atol=1e-6, rtol=1e-4)


def test_the_export_predicts_raw_rows_as_the_trainer_does_its_own(trained):
    trainer, rows = trained
    _, errors, _ = dense_step(trainer, rows)
    inputs, targets = rows.view(-1, 2, 3, 8).unbind(1)
    scales = torch.stack([layer.target_scale for layer in trainer._layers])
    gaps = ((trainer.export()(inputs) - targets) * scales - torch.stack(errors, 1)).abs().amax((1, 2))
    assert (gaps < 1e-3).float().mean() > 0.99  # a code at the very threshold may go either way


def test_it_stores_only_the_triangle_and_no_layer_reads_a_later_one(built):
    stored = load_file(built.store / "saes/clt/sae_weights.safetensors")
    assert [tuple(stored[f"W_dec.{layer}"].shape) for layer in range(3)] == [(48, 96), (48, 64), (48, 32)]
    sae = load_sae(built.store / "saes/clt")
    x = rows_of(built, "x")
    changed = x.clone()
    changed[:, 2] += 1
    assert torch.equal(sae(x)[:, :2], sae(changed)[:, :2])
    changed[:, 0] += 1
    assert not torch.equal(sae(x)[:, 1], sae(changed)[:, 1])
    with pytest.raises(PipelineError, match=r"cross-layer transcoder.*Use `trace`"):
        sae.attach()


def test_its_metrics_are_by_layer_and_with_every_layer_in_place(built, gpt2):
    sae, metrics = load_sae(built.store / "saes/clt"), metrics_of(built, "clt")
    x, y = (rows_of(built, site) for site in "xy")
    fvus = (sae(x) - y).square().sum((0, 2)) / (y - y.mean(0)).square().sum((0, 2))
    assert [each["fvu"] for each in metrics["layers"]] == pytest.approx(fvus.tolist(), rel=1e-3)
    assert metrics["l0"] == pytest.approx(12, rel=0.15)
    assert metrics["fvu"] < metrics["linear_fvu"]
    for layer, own in enumerate(metrics["layers"]):
        assert own["linear_fvu"] == pytest.approx(metrics_of(built, f"mlp__layer{layer}")["linear_fvu"], rel=1e-2)

    built.settings["saes"]["every"] = {"data": "lm/x", "target": "lm/y", "eval_items": 1000} | CLT
    built.settings["saes"]["every"]["checkpoint"] = built.store / "saes/clt"
    built.build("evals")
    del built.settings["saes"]["every"]
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    read = []

    def stand_in(layer, module, inputs, output):
        read[layer:] = [inputs[0][0]]
        padded = torch.stack([*read, *[torch.zeros_like(read[0])] * (2 - layer)], 1)
        return torch.cat([output[:, :1], sae(padded)[None, 1:, layer]], 1)

    for layer, block in enumerate(model.transformer.h):
        block.mlp.register_forward_hook(lambda *arguments, layer=layer: stand_in(layer, *arguments))
    windows = list(open_dataset(built.store / "datasets/text", "val"))
    losses = [model(each[None], labels=each[None]).loss.item() for each in windows]
    expected = np.average(losses, weights=[len(each) - 1 for each in windows])
    assert metrics_of(built, "every")["ce_spliced"] == pytest.approx(expected, abs=1e-4)


def test_its_features_have_layers_and_labels(built):
    features = open_features(built.store / "features/clt")
    assert [features[at].layer for at in (0, 47, 48, 143)] == [0, 0, 1, 2]
    assert sum(bool(each.label) for each in features) > 100
    assert "cross-layer transcoder for 3 layers" in (built.store / "reports/clt/index.html").read_text()


@pytest.mark.parametrize("cache", [True, False])
def test_an_interrupted_training_resumes_to_the_same_weights(bench, gpt2, cache):
    set_up_mlps(bench, gpt2, whole=CLT | {"rows": 4096})
    bench.settings["activations"]["lm"] |= {} if cache else {"cache": False, "round_rows": 1024, "sample_rows": 1024}
    bench.build("saes")
    expected = load_file(bench.store / "saes/whole/sae_weights.safetensors")
    step = CrossLayerTrainer.step

    def interrupted(trainer, batches):
        if trainer.steps_done == 20:
            raise KeyboardInterrupt
        step(trainer, batches)

    bench.settings["store"] = "other"
    with pytest.raises(KeyboardInterrupt), mock.patch.object(CrossLayerTrainer, "step", interrupted):
        bench.build("saes")
    bench.build("saes")
    other = bench.root / "other/saes/whole"
    assert json.loads((other / "manifest.json").read_text())["details"]["training"]["resumed_from_step"] == 20
    torch.testing.assert_close(load_file(other / "sae_weights.safetensors"), expected, atol=0, rtol=0)


def test_it_starts_from_a_transcoder_for_each_layer_and_is_trained_again_on_new_data(bench, gpt2):
    set_up_mlps(bench, gpt2, mlp={}, clt=CLT | {"init_from": "mlp", "lr": 1e-9, "rows": 256})
    estimate = make_plan(bench.pipeline()).estimates("cpu")["saes/clt"]
    bench.build("saes")
    assert estimate.size == pytest.approx((bench.store / "saes/clt/sae_weights.safetensors").stat().st_size, rel=0.05)
    x = rows_of(bench, "x")
    alone = torch.stack([load_sae(bench.store / f"saes/mlp__layer{at}")(x[:, at]) for at in range(3)], 1)
    assert (load_sae(bench.store / "saes/clt")(x) - alone).norm() < 0.1 * (alone - alone.mean(0)).norm()
    tiny.write_texts(bench.root / "text", range(10, 12))
    assert "saes/clt" in bench.build("saes")
    assert bench.manifest("saes/clt")["details"]["changes"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": "lm/x_0", "target": "lm/y_0"}, r"must each name a site with a `\*`"),
        ({"architecture": "topk"}, "trains as `architecture: batchtopk`"),
        ({"on_new_data": "continue"}, "`on_new_data` is not offered"),
        ({"init_from": "hf://a/b"}, "one for each of the same 3 `layers`"),
    ],
)
def test_what_it_does_not_offer_is_refused(bench, gpt2, keys, message):
    with pytest.raises(PipelineError, match=message):
        set_up_mlps(bench, gpt2, clt=CLT | keys).pipeline()


def test_it_starts_only_from_transcoders_of_its_own_layers(bench, gpt2):
    clt = CLT | {"data": "late/x", "target": "late/y", "init_from": "mlp"}
    sets = set_up_mlps(bench, gpt2, mlp={}, clt=clt).settings["activations"]
    sets |= {"lm": sets["lm"] | {"layers": "0-1"}, "late": sets["lm"] | {"layers": "1-2"}}
    with pytest.raises(PipelineError, match="one for each of the same 2 `layers`"):
        bench.pipeline()


def test_it_is_compared_like_any_other(built, command):
    built.pipeline()
    assert "features match" in command("compare", "clt", "clt", "-p", built.file)


@pytest.mark.parametrize("library", ["circuit-tracer", "Gemma Scope 2"])
def test_other_libraries_open_from_a_folder_and_the_hub(hub, gpt2, library):
    folder = hub.folder / hub.commit / "clt/width_262k"
    layers = [random_sets.layer_weights(layer, skip=library != "circuit-tracer") for layer in range(3)]
    decoders = [torch.nn.functional.pad(random_sets.later_decoders(at, 3), (0, 0, at, 0)) for at in range(3)]
    if library == "circuit-tracer":
        random_sets.cross_layer(folder, gpt2, 3)
    for at, own in enumerate(layers if library != "circuit-tracer" else ()):
        renamed = {name.lower(): each for name, each in own.items() if name != "W_skip"}
        renamed |= {"w_dec": decoders[at], "affine_skip_connection": own["W_skip"].T}
        write_tensors(folder / f"params_layer_{at}.safetensors", renamed)
    x = torch.randn(16, 3, 32)
    expected = torch.zeros(16, 3, 32)
    for at, own in enumerate(layers):
        pre = x[:, at] @ own["W_enc"] + own["b_enc"]
        expected += torch.einsum("rf,fld->rld", pre * (pre > own["threshold"]), decoders[at])
        expected[:, at] += own["b_dec"] + x[:, at] @ own.get("W_skip", torch.zeros(32, 32)).T
    for location in (folder, "hf://lab/gemma-scope-2-1b-pt/clt/width_262k"):
        torch.testing.assert_close(load_sae(location)(x), expected, atol=1e-4, rtol=1e-4)
    for file in folder.glob("*_2.safetensors"):
        file.unlink()
    with pytest.raises(PipelineError, match="lacks the files of layer 2"):
        load_sae(folder)


def test_two_commands_go_from_text_to_a_graph_and_inspect_takes_its_export(command, gpt2):
    tiny.write_texts(Path("texts"), range(6))
    command("train", gpt2, "texts", "--cross-layer", "--latents", 32, "--k", 4, "--context", 32, "--out", "p")
    said = command("trace", "clt", "kalo mine, suta", "-p", "p")
    assert said.endswith(f"{Path('circuit-kalo-mine-suta/index.html').absolute()}\n")
    with pytest.raises(PipelineError, match="has a skip, and circuit-tracer's files"):
        command("export", "clt", "set", "--format", "circuit-tracer", "-p", "p")

    Path("p/sae.yaml").write_text(Path("p/sae.yaml").read_text().replace("skip: true", "rows: 4096"))
    command("build", "-p", "p")
    command("export", "clt", "set", "--format", "circuit-tracer", "-p", "p")
    ours = trace("p/artifacts/saes/clt", "kalo mine")
    assert trace("set", "kalo mine").replacement == pytest.approx(ours.replacement, abs=1e-6)
    command("inspect", "set", "texts", "--out", "q")
    assert trace("q/artifacts/saes/published", "kalo mine").replacement == pytest.approx(ours.replacement, abs=1e-6)

    index = json.loads(gzip.decompress(Path("set/features/index.json.gz").read_bytes()))["1"]
    feature = next(each for each in open_features("p/artifacts/features/clt")[32:64] if each.label)
    packed = Path("set/features", index["filename"]).read_bytes()[index["offsets"][feature.number - 32] :]
    shown = json.loads(gzip.decompress(packed[4 : 4 + int.from_bytes(packed[:4], "little")]))
    assert shown["examples_quantiles"][0]["quantile_name"] == f"Strongest: {feature.label}"
    example = shown["examples_quantiles"][0]["examples"][0]
    assert example["tokens_acts_list"][example["train_token_ind"]] == pytest.approx(feature.max, abs=1e-3)
