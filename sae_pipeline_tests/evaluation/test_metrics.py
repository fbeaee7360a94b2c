import json

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.analysis.evaluation.probe import MOST_CLASSES, sparse_probe
from sae_pipeline.analysis.evaluation.reconstruction import measure
from sae_pipeline.analysis.evaluation.sources import open_sources
from sae_pipeline.analysis.evaluation.splice import splice_metrics
from sae_pipeline.analysis.evaluation.tracing import trace_rows
from sae_pipeline.config.saes import SaeConfig, Training
from sae_pipeline.dictionary.architectures.topk import TopK
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.loading import load_adapter
from sae_pipeline_tests.activations.references import stored
from sae_pipeline_tests.models import zoo
from testbed import tiny


def metrics_of(bench, name):
    return json.loads((bench.store / "evals" / name / "metrics.json").read_text())


def sources(bench, site):
    return open_sources({site: Artifact(bench.store / "memmaps" / site)}, SaeConfig(data=site))


def identity_sae():
    """relu(x) - relu(-x)"""
    sae = TopK(tiny.WIDTH, Training(latents=2 * tiny.WIDTH, k=tiny.WIDTH))
    sae.encoder.data = sae.W_dec.data = torch.cat([torch.eye(tiny.WIDTH), -torch.eye(tiny.WIDTH)])
    return sae


def spliced(bench, site, sae):
    project, store = bench.write(), Store(bench.store)
    datasets = {name: (config, store.require(f"datasets/{name}")) for name, config in project.datasets.items()}
    config, identities = project.activations[site.partition("/")[0]], Identities(bench.root, store, read_only=False)
    trace = trace_rows(store.require(f"memmaps/{site}"), config, datasets, identities)
    mean = stored(bench, site).stats.mean
    return splice_metrics(load_adapter(trace.batcher.spec, "cpu"), trace, sae, mean, 8, Runtime())[0]


@pytest.mark.parametrize("signal", ["output", "input", "diff"])
def test_an_identity_sae_recovers_everything(built, signal):
    metrics = measure(identity_sae(), sources(built, f"lm/{signal}"), 10_000)
    assert (metrics["fvu"], metrics["cosine"], metrics["shrinkage"]) == pytest.approx((0, 1, 1), abs=1e-9)
    text, images = (spliced(built, f"{name}/{signal}", identity_sae()) for name in ("lm", "vit"))
    assert (text["ce_recovered"], text["kl"]) == pytest.approx((1, 0), abs=1e-3)
    assert images["output_change"] < 1e-5 < 1e-3 < images["output_change_ablated"]


@pytest.mark.parametrize("batch_size", [1, 37, None])
def test_the_mean_predictor_scores_one(built, batch_size):
    sae = TopK(tiny.WIDTH, Training(latents=8, k=2))
    sae.b_dec.data = stored(built, "vit/output", "val")[:].mean(0)
    metrics = measure(sae, sources(built, "vit/output"), 10_000, batch_size)
    assert (metrics["fvu"], metrics["l0"], metrics["dead_fraction"]) == pytest.approx((1, 0, 1))


def test_batch_size_changes_nothing(built):
    sae = load_sae(built.store / "saes/output")
    one, other = (measure(sae, sources(built, "lm/output"), 300, size) for size in (7, 1000))
    assert one["sources"]["lm/output"] == pytest.approx(other["sources"]["lm/output"], rel=1e-6)
    assert one["density_histogram"] == other["density_histogram"]


def coded(sae, rows):
    with torch.no_grad():
        return (each.double().numpy() for each in (rows[:], sae.encode(rows[:]), sae(rows[:])))


def test_metrics_equal_a_direct_computation(built):
    sae, metrics = load_sae(built.store / "saes/output"), metrics_of(built, "output")
    x, codes, rebuilt = coded(sae, stored(built, "lm/output", "val"))
    train = stored(built, "lm/output")[:].double().numpy()
    density, total = (codes != 0).mean(0), ((x - x.mean(0)) ** 2).sum()
    sizes, rebuilt_sizes = np.linalg.norm(x, axis=1), np.linalg.norm(rebuilt, axis=1)
    components = np.linalg.svd(train - train.mean(0), full_matrices=False).Vh[: round(density.sum())]
    centred, decoder = x - train.mean(0), sae.W_dec.detach().double().numpy()
    decoder /= np.linalg.norm(decoder, axis=1, keepdims=True)
    wanted = {
        "rows": len(x),
        "fvu": ((x - rebuilt) ** 2).sum() / total,
        "pca_fvu": ((centred - centred @ components.T @ components) ** 2).sum() / total,
        "cosine": ((x * rebuilt).sum(1) / sizes / rebuilt_sizes).mean(),
        "shrinkage": (rebuilt_sizes / sizes).mean(),
        "l0": density.sum(),
        "dead_fraction": (density == 0).mean(),
        "dense_fraction": (density > 0.1).mean(),
        "decoder_overlap": ((decoder @ decoder.T)[~np.eye(64, dtype=bool)] ** 2).mean(),
    }
    assert {key: metrics[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)
    histogram = metrics["density_histogram"]
    assert histogram["counts"] == np.histogram(np.log10(density[density > 0]), histogram["log10_edges"])[0].tolist()


@pytest.mark.parametrize("signal", ["output", "input", "diff"])
@torch.no_grad()
def test_cross_entropy_equals_that_of_a_model_patched_by_hand(built, gpt2, signal):
    model, sae = AutoModelForCausalLM.from_pretrained(gpt2), load_sae(built.store / "saes" / signal)
    block, mean = model.transformer.h[1], stored(built, f"lm/{signal}").stats.mean
    forward, dataset = block.forward, open_dataset(built.store / "datasets/text", "val")
    windows = [dataset[item] for item in range(len(dataset))]

    def log_probs(change):
        def edit(x):
            return torch.cat([x[:, :1], change(x[:, 1:])], 1)

        def patched(x, *args, **kwargs):
            y = forward(edit(x) if signal == "input" else x, *args, **kwargs)
            return {"input": y, "output": edit(y), "diff": x + edit(y - x)}[signal]

        block.forward = patched
        return torch.cat([model(ids[None]).logits[0, :-1] for ids in windows]).log_softmax(-1)

    outputs = log_probs(lambda x: x), log_probs(sae), log_probs(mean.expand_as)
    clean, with_sae, ablated = (
        float(torch.nn.functional.nll_loss(each, torch.cat([ids[1:] for ids in windows]))) for each in outputs
    )
    kl = torch.nn.functional.kl_div(outputs[1], outputs[0], reduction="batchmean", log_target=True)
    metrics = metrics_of(built, signal)
    found = [metrics[key] for key in ("ce_clean", "ce_spliced", "ce_ablated", "kl")]
    assert found == pytest.approx([clean, with_sae, ablated, float(kl)], rel=1e-4)
    assert metrics["ce_recovered"] == pytest.approx((ablated - with_sae) / (ablated - clean), abs=1e-2)


@torch.no_grad()
def test_output_change_equals_that_of_a_model_patched_by_hand(built, dino):
    model, sae = AutoModel.from_pretrained(dino), load_sae(built.store / "saes/vision")
    dataset = open_dataset(built.store / "datasets/images", "val")
    pixels = torch.cat([zoo.normalized(dataset[item][32]) for item in range(len(dataset))])
    clean = model(pixels).last_hidden_state
    model.encoder.layer[0].register_forward_hook(lambda _, args, y: torch.cat([y[:, :1], sae(y[:, 1:])], 1))
    change = (model(pixels).last_hidden_state - clean).norm() / clean.norm()
    assert metrics_of(built, "vision")["output_change"] == pytest.approx(float(change), rel=1e-4)


def test_a_mixture_is_judged_by_its_quotas_and_per_source(built):
    sae, metrics = load_sae(built.store / "saes/mixed"), metrics_of(built, "mixed")
    parts, weights = [], []
    for site, share in (("lm/output", 0.75), ("vit/output", 0.25)):
        x, _, rebuilt = coded(sae, stored(built, site, "val"))
        fvu = ((x - rebuilt) ** 2).sum() / ((x - x.mean(0)) ** 2).sum()
        assert metrics["sources"][site]["fvu"] == pytest.approx(fvu, rel=1e-5)
        parts.append(np.stack([x, rebuilt]))
        weights += [share / len(x)] * len(x)
    x, rebuilt = np.concatenate(parts, 1)
    fvu = (weights @ (x - rebuilt) ** 2).sum() / (weights @ (x - weights @ x) ** 2).sum()
    assert metrics["fvu"] == pytest.approx(fvu, rel=1e-5)
    assert metrics["ce_clean"] == pytest.approx(metrics["sources"]["lm/output"]["ce_clean"])
    assert metrics["output_change"] == pytest.approx(metrics["sources"]["vit/output"]["output_change"])


def test_imported_rows_say_what_is_absent_and_unequal_widths_are_refused(bench):
    for name, width in (("a", 8), ("b", 12)):
        np.save(bench.root / f"{name}.npy", tiny.planted_rows(300, width)[0])
    bench.settings = {
        "activations": {"x": {"arrays": {"a": "a.npy", "b": "b.npy"}, "val_fraction": 0}},
        "saes": {"s": {"data": "x/a", **zoo.QUICK_SAE}},
    }
    bench.build()
    metrics = metrics_of(bench, "s")
    for key in ("ce_clean", "ce_spliced", "ce_recovered", "kl", "output_change"):
        assert (metrics[key], metrics["absent"][key]) == (None, "imported activations have no model")
    assert metrics["split"] == "train"
    assert "no holdout" in bench.manifest("evals/s")["warnings"][0]
    with pytest.raises(ConfigError, match="records no model"), load_sae(bench.store / "saes/s").attach():
        pass
    bench.settings["saes"]["s"]["data"] = {"x/a": 8, "x/b": 8}
    with pytest.raises(ConfigError, match="x/a has width 8, x/b has width 12"):
        bench.build()


def test_the_probe_tells_the_labels_apart(built):
    probe = metrics_of(built, "vision")["probe"]
    assert probe["accuracy"] == probe["raw_accuracy"] == 1 > probe["majority_accuracy"]
    assert (probe["classes"], probe["images"]) == (2, built.manifest("datasets/images")["counts"]["val"])
    assert "probe" in metrics_of(built, "output")["absent"]


def test_the_probe_finds_a_planted_feature_and_nothing_in_noise():
    random = np.random.default_rng(0)
    labels, noise = random.integers(0, 3, 1200), random.normal(size=(1200, 300))
    planted = noise + 8 * (np.arange(300) == 100 + labels[:, None])
    found, chance = (sparse_probe(x[:600], labels[:600], x[600:], labels[600:]) for x in (planted, noise))
    assert found == 1
    assert chance == pytest.approx(1 / 3, abs=0.06)


def test_the_probe_takes_the_commonest_of_many_labels(bench):
    for label in range(MOST_CLASSES + 8):
        tiny.write_images(bench.root / "images" / str(label), range(3 * label, 3 * label + 3), (8, 8))
    bench.settings = {
        "datasets": {"images": {"kind": "images", "path": "images", "resolutions": 8, "val_fraction": 0.2}},
        "activations": {"raw": {"dataset": "images", "model": "pixels", "patch_size": 4}},
        "saes": {"s": {"data": "raw/patches", **zoo.QUICK_SAE}},
    }
    bench.build("evals")
    assert metrics_of(bench, "s")["probe"]["classes"] == MOST_CLASSES


def test_a_capped_evaluation_meets_every_patch_position():
    picks = spread(256 * 1024, 65536)
    assert len(picks) == 65536
    assert (np.diff(picks) > 0).all()
    assert np.bincount(picks % 256, minlength=256).min() > 128
    assert spread(5, 9).tolist() == [0, 1, 2, 3, 4]
    assert not len(spread(0, 9))


def test_nothing_is_called_recovered_where_ablation_lowers_the_cross_entropy(text_bench, tmp_path):
    untrained = tiny.save_gpt2(tmp_path / "untrained")
    text_bench.settings["activations"]["lm"]["model"] = untrained
    text_bench.build("reports")
    metrics = json.loads((text_bench.store / "evals/s/metrics.json").read_text())
    assert metrics["ce_ablated"] < metrics["ce_clean"]
    assert metrics["ce_recovered"] is metrics["ce_recovered_se"] is None
    assert "does not raise" in metrics["absent"]["ce_recovered"]
