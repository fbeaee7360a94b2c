"""Metrics beyond the mean error, each against a direct computation."""

import json

import numpy as np
import pytest
import torch
from scipy import sparse
from transformers import AutoModelForCausalLM, AutoTokenizer

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.analysis.evaluation import alignment
from sae_pipeline.analysis.evaluation.dictionary import duplicate_fraction
from sae_pipeline.analysis.evaluation.uncertainty import Groups, ratio_error
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.web.sweep import is_on_front
from sae_pipeline_tests.activations.references import stored
from sae_pipeline_tests.evaluation.test_metrics import coded, metrics_of
from sae_pipeline_tests.models import zoo
from testbed import tiny


def dense_cknna(x, z):
    n = len(x)

    def nearest(kernel):
        kernel = np.where(np.eye(n), -np.inf, kernel)
        return kernel >= np.sort(kernel, 1)[:, -10, None]

    def similarity(k, g):
        p, q = (each * (nearest(k) & nearest(g)) for each in (k, g))
        return (np.trace(p @ q) + p.sum() * q.sum() / (n - 1) / (n - 2) - 2 * (p @ q).sum() / (n - 2)) / n / (n - 3)

    k, g = x @ x.T, z @ z.T
    return similarity(k, g) / np.sqrt(similarity(k, k) * similarity(g, g))


def jackknife(numerators, denominators):
    left_out = (numerators.sum() - numerators) / (denominators.sum() - denominators)
    return np.sqrt((len(left_out) - 1) * left_out.var())


def test_cknna_equals_the_dense_formula(monkeypatch):
    monkeypatch.setattr(alignment, "_BLOCK", 64)
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 12))
    z = np.maximum(x @ random.normal(size=(12, 80)) - 2, 0)
    assert alignment.cknna(torch.from_numpy(x), sparse.csr_array(z)) == pytest.approx(dense_cknna(x, z), rel=1e-9)
    assert alignment.cknna(torch.from_numpy(x), sparse.csr_array(3 * x)) == pytest.approx(1)
    assert alignment.cknna(torch.from_numpy(x), sparse.csr_array(0 * z)) is None


def test_an_evaluation_has_cknna_duplicates_and_the_error_of_fvu(built):
    sae, metrics, rows = (
        load_sae(built.store / "saes/output"),
        metrics_of(built, "output"),
        stored(built, "lm/output", "val"),
    )
    x, codes, rebuilt = coded(sae, rows)
    assert metrics["cknna"] == pytest.approx(dense_cknna(x - rows.stats.mean.numpy(), codes), abs=0.01)
    assert metrics["duplicate_fraction"] == duplicate_fraction(Directions.of(sae))
    by_unit = (np.add.reduceat(((x - other) ** 2).sum(1), rows.unit_starts[:-1]) for other in (rebuilt, x.mean(0)))
    assert metrics["fvu_se"] == pytest.approx(jackknife(*by_unit), rel=0.1)


@torch.no_grad()
def test_the_error_of_recovered_cross_entropy_equals_a_jackknifes(built, gpt2):
    model, sae = AutoModelForCausalLM.from_pretrained(gpt2), load_sae(built.store / "saes/output")
    dataset, mean = open_dataset(built.store / "datasets/text", "val"), stored(built, "lm/output").stats.mean

    def losses(change):
        with model.transformer.h[1].register_forward_hook(lambda _, __, y: torch.cat([y[:, :1], change(y[:, 1:])], 1)):
            windows = (dataset[item][None] for item in range(len(dataset)))
            return np.array([float(model(ids, labels=ids).loss) * (ids.shape[1] - 1) for ids in windows])

    clean, spliced, ablated = losses(lambda x: x), losses(sae), losses(mean.expand_as)
    expected = jackknife(ablated - spliced, ablated - clean)
    assert metrics_of(built, "output")["ce_recovered_se"] == pytest.approx(expected, rel=0.15)


def test_a_mixtures_standard_error_is_the_spread_over_many_draws():
    random, ratios, errors = np.random.default_rng(0), [], []
    for _ in range(2000):
        sources = []
        for share, count, level in ((0.75, 60, 0.1), (0.25, 25, 0.8)):
            sizes = random.integers(5, 50, count)
            denominators = sizes * random.gamma(8, 1, count)
            sources.append(Groups(denominators * level * random.gamma(5, 0.2, count), denominators, sizes, share))
        top, bottom = (sum(each.share * each[part].sum() / each.sizes.sum() for each in sources) for part in (0, 1))
        ratios.append(top / bottom)
        errors.append(ratio_error(sources))
    assert np.mean(errors) == pytest.approx(np.std(ratios), rel=0.07)
    assert ratio_error([Groups(*np.ones((3, 1)))]) is None


def test_planted_duplicates_are_counted():
    decoder = torch.randn(600, 64, generator=torch.Generator().manual_seed(0))
    decoder[:30], decoder[30:40] = 3 * decoder[300:330] + 0.1, -decoder[400:410]
    assert duplicate_fraction(Directions(decoder)) == 60 / 600


def test_outliers_are_measured_and_their_token_is_named(bench, gpt2):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2)
    tiny.write_texts(bench.root / "text", range(12), size=600)
    text = "".join(path.read_text() for path in (bench.root / "text").rglob("*.txt"))
    shares = np.bincount(ids := tokenizer(text)["input_ids"]) / len(ids)
    model.transformer.wte.weight.data[token := int(np.abs(shares - 0.01).argmin())] *= 1000
    model.save_pretrained(bench.root / "model")
    tokenizer.save_pretrained(bench.root / "model")
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "context": 32, "val_fraction": 0.25}},
        "activations": {"lm": {"dataset": "text", "model": "model", "sites": {"x": "transformer.h.0"}}},
        "saes": {"s": {"data": "lm/x", **zoo.QUICK_SAE}},
    }
    bench.build()
    metrics = metrics_of(bench, "s")
    x, codes, rebuilt = coded(load_sae(bench.store / "saes/s"), stored(bench, "lm/x", "val"))
    distances, squares = np.linalg.norm(x - np.median(x, 0), axis=1), ((x - x.mean(0)) ** 2).sum(1)
    typical = distances <= 5 * np.median(distances)
    wanted = {
        "outlier_fraction": 1 - typical.mean(),
        "outlier_variance": squares[~typical].sum() / squares.sum(),
        "fvu_typical": ((x - rebuilt)[typical] ** 2).sum() / ((x[typical] - x[typical].mean(0)) ** 2).sum(),
        "l0_typical": (codes[typical] != 0).sum(1).mean(),
    }
    assert {key: metrics[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)
    assert metrics["sources"]["lm/x"]["outliers"]["tokens"] == [[tokenizer.decode([token]), 1]]
    (warning,) = bench.manifest("evals/s")["warnings"]
    assert f"on the tokens {tokenizer.decode([token])!r} (100%)" in warning
    assert bench.checks("evals/s")["no_outliers"] == (False, warning.removesuffix("."))
    assert json.dumps(warning) in (bench.store / "reports/s/data/summary.js").read_text()


def test_rows_without_outliers_raise_no_alarm(built):
    metrics = metrics_of(built, "output")
    assert (metrics["fvu_typical"], metrics["outlier_fraction"]) == pytest.approx((metrics["fvu"], 0))
    assert not metrics["warnings"]
    assert built.checks("evals/output")["no_outliers"][0]


@pytest.mark.parametrize("form", ["folders", "jsonl", "csv", "misspelt"])
def test_labelled_text_is_probed(bench, gpt2, form):
    random, kinds = np.random.default_rng(0), {"low": list("abcdef"), "high": list("uvwxyz")}
    records = [(label, " ".join(random.choice(kinds[label], 30))) for label in list(kinds) * 40]
    files = {
        "folders": {f"{label}/{at}.txt": text for at, (label, text) in enumerate(records)},
        "csv": {"a.csv": "Topic,Text\n" + "".join(f"{label},{text}\n" for label, text in records)},
    }.get(form, {"a.jsonl": "".join(json.dumps({"text": text, "topic": label}) + "\n" for label, text in records)})
    for name, content in files.items():
        (path := bench.root / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    field = {"folders": None, "misspelt": "topik"}.get(form, "topic")
    bench.settings = {
        "datasets": {
            "text": {"kind": "text", "path": "text", "context": 32, "val_fraction": 0.3, "label_field": field}
        },
        "activations": {"lm": {"dataset": "text", "model": gpt2, "sites": {"x": "transformer.h.0"}}},
        "saes": {"s": {"data": "lm/x", **zoo.QUICK_SAE, "eval_items": 0}},
    }
    bench.build("evals")
    probe = metrics_of(bench, "s")["probe"]
    if form == "misspelt":
        assert probe is None
        assert "check `label_field`" in str(bench.manifest("datasets/text")["warnings"])
    else:
        assert probe["accuracy"] > 0.85 > 0.7 > probe["majority_accuracy"]
        assert (probe["classes"], probe["texts"]) == (2, len(stored(bench, "lm/x", "val").unit_starts) - 1)


def test_the_front_holds_the_variants_that_nothing_beats_on_the_same_data():
    variants = [(16, 0.3, 0), (31.99, 0.25, 0), (32, 0.2, 0), (32, 0.2, 0), (64, 0.2, 0), (64, 0.1, 0), (64, 0.9, 1)]
    rows = [{"l0_typical": l0, "fvu_typical": fvu, "swept": {"layer": layer}} for l0, fvu, layer in variants]
    assert [is_on_front(row, rows) for row in rows] == [True, False, True, True, False, True, True]
