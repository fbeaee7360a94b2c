"""The report's data, against the SAE run directly on the stored rows."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sae_pipeline import load_sae, open_activations, open_dataset
from sae_pipeline.models.tokens import read_passage, read_token
from sae_pipeline.reports import features
from sae_pipeline.reports.sweep import reappearing_share


def data(bench, name):
    text = (bench.store / f"reports/s/data/{name}.js").read_text()
    return json.loads(f"[{text.removeprefix('receive(').removesuffix(');' + chr(10))}]")[1]


def test_text_features_match_a_direct_computation(text_bench, gpt2, monkeypatch):
    monkeypatch.setattr(features, "_SPILL_ENTRIES", 1000)
    text_bench.settings["saes"]["s"]["latents"] = 100
    text_bench.build()
    sae, tokenizer = load_sae(text_bench.store / "saes/s"), AutoTokenizer.from_pretrained(gpt2)
    splits = {split: open_activations(text_bench.store / "memmaps/lm/resid", split) for split in ("val", "train")}
    codes = torch.cat([sae.encode(rows[:]) for rows in splits.values()])
    places = [(split, row) for split, rows in splits.items() for row in range(len(rows))]
    summary, found = data(text_bench, "summary"), data(text_bench, "features-0") + data(text_bench, "features-1")
    assert summary["rows"] == len(codes)
    assert [count for count, *_ in summary["features"]] == (codes != 0).sum(0).tolist()
    assert [sum(feature["histogram"]) for feature in found] == (codes != 0).sum(0).tolist()

    model, directions = AutoModelForCausalLM.from_pretrained(gpt2), torch.nn.functional.normalize(sae.W_dec)
    for latent in (codes != 0).sum(0).topk(5).indices.tolist():
        split, row = places[codes[:, latent].argmax()]
        origin, (number, peak, positions, shades) = splits[split].origin(row), found[latent]["groups"][0][0]
        example = data(text_bench, f"examples-{number // 16}")[str(number)]
        window = open_dataset(text_bench.store / "datasets/text", split)[example["item"]]
        assert peak == pytest.approx(codes[:, latent].max().item(), rel=1e-3)
        assert (example["path"], example["item"], example["split"]) == (origin.path, origin.item, split)
        assert shades[positions.index(origin.position)] == 100
        assert "".join(example["tokens"]) == tokenizer.decode(window)
        assert all(0 not in each[2] for group in found[latent]["groups"] for each in group)
        for (low, high), group in zip(summary["ranges"], found[latent]["groups"][1:], strict=True):
            assert all(low < each[1] / peak <= high * 1.001 for each in group)
        assert found[latent]["nearest"][0][0] == (directions @ directions[latent]).topk(2).indices[1]
        logits = model.lm_head(model.transformer.ln_f(1000 * sae.W_dec[latent]))
        assert found[latent]["promotes"][0][0] == read_token(tokenizer, int(logits.argmax()))
        assert found[latent]["suppresses"][0][0] == read_token(tokenizer, int(logits.argmin()))


def test_report_rows_caps_the_pass_and_imports_name_their_file(array_bench):
    array_bench.settings["saes"]["s"]["report_rows"] = 500
    array_bench.build()
    assert data(array_bench, "summary")["rows"] == 500
    assert {example["path"] for example in data(array_bench, "examples-0").values()} == {"rows.npy"}


def test_characters_split_over_tokens_read_properly(gpt2):
    tokenizer, text = AutoTokenizer.from_pretrained(gpt2), "kalo é日本 🙂 mine"
    ids = tokenizer(text)["input_ids"]
    pieces = read_passage(tokenizer, ids)
    assert ("".join(pieces), len(pieces)) == (text, len(ids))
    assert "" in pieces
    assert [read_token(tokenizer, token) for token in tokenizer("é")["input_ids"]] == ["\\xc3", "\\xa9"]


def test_a_sweep_is_compared_on_one_page(array_bench):
    array_bench.settings["saes"]["s"]["sweep"] = {"k": [2, 3], "seed": [0, 1]}
    array_bench.build()
    folder = array_bench.store / "reports/s"
    comparison = json.loads((folder / "comparison.json").read_text())
    first, second = (load_sae(array_bench.store / f"saes/s__k3__seed{seed}").W_dec for seed in (0, 1))
    cosines = torch.cosine_similarity(first[:, None], second[None], dim=2)
    expected = ((cosines.amax(0) >= 0.7).float().mean() + (cosines.amax(1) >= 0.7).float().mean()) / 2
    assert comparison["reappearing"]["k 3"] == pytest.approx(expected.item())
    assert reappearing_share(first, first.flip(0)) == 1
    for row in comparison["variants"]:
        assert row["fvu"] == array_bench.manifest(f"evals/{row['name']}")["details"]["metrics"]["fvu"]
        assert f'href="../{row["name"]}/index.html"' in (folder / "index.html").read_text()
