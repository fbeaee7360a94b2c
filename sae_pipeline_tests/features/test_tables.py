"""`features/<name>`, against the SAE run directly on the stored rows."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sae_pipeline import load_sae, open_activations, open_dataset, open_features
from sae_pipeline.analysis.features import firings
from sae_pipeline.analysis.features.search import MISSED, rank
from sae_pipeline.analysis.features.selection import RANGES
from sae_pipeline.analysis.features.words import excerpt, words_of
from sae_pipeline.models.tokens import read_passage, read_token
from testbed import tiny


def table(bench, name, sae="s"):
    return pd.read_parquet(bench.store / f"features/{sae}/{name}.parquet")


def all_codes(bench, memmap):
    splits = {split: open_activations(bench.store / "memmaps" / memmap, split) for split in ("val", "train")}
    codes = torch.cat([load_sae(bench.store / "saes/s").encode(rows[:]) for rows in splits.values()])
    return codes, [(split, rows.origin(row)) for split, rows in splits.items() for row in range(len(rows))]


def test_text_features_match_a_direct_computation(text_bench, gpt2, monkeypatch):
    monkeypatch.setattr(firings, "_SPILL_ENTRIES", 1000)
    monkeypatch.setattr(firings, "BUCKET", 32)
    text_bench.settings["saes"]["s"]["latents"] = 100
    text_bench.build("features")
    sae, tokenizer = load_sae(text_bench.store / "saes/s"), AutoTokenizer.from_pretrained(gpt2)
    (codes, places), found = all_codes(text_bench, "lm/resid"), table(text_bench, "features")
    counts, features = (codes != 0).sum(0), open_features(text_bench.store / "features/s")
    assert found["count"].tolist() == found.histogram.map(sum).tolist() == counts.tolist()
    assert found.density.to_numpy() == pytest.approx(counts / len(codes))
    assert found["mean"].to_numpy() == pytest.approx(codes.sum(0) / counts.clamp(min=1), rel=1e-4)
    file = text_bench.store / "features/s/examples.parquet"
    query = f"select feature, max(activation) as top from '{file}' group by 1 order by 1"
    assert duckdb.sql(query).df().top.to_numpy() == pytest.approx(codes.amax(0)[counts > 0], rel=1e-4)

    row_of = {(split, origin.item, origin.position): row for row, (split, origin) in enumerate(places)}
    samples = table(text_bench, "samples").merge(table(text_bench, "contexts"), on="context")
    rows = [row_of[key] for key in zip(samples.split, samples["item"], samples.position, strict=True)]
    assert samples.activation.to_numpy() == pytest.approx(codes[rows, samples.feature.tolist()], abs=1e-4)
    assert set(samples.context[samples.unseen]).isdisjoint(samples.context[~samples.unseen])
    examples = table(text_bench, "examples")
    shares = examples.activation / found["max"][examples.feature].to_numpy()
    for group, (low, high) in enumerate(RANGES, 1):
        assert (examples.group == group).any()
        assert shares[examples.group == group].between(low - 1e-6, high + 1e-6).all()

    model, directions = AutoModelForCausalLM.from_pretrained(gpt2), torch.nn.functional.normalize(sae.W_dec)
    for latent in counts.topk(5).indices.tolist():
        (split, origin), feature = places[codes[:, latent].argmax()], features[latent]
        best = feature.examples[0]
        window = open_dataset(text_bench.store / "datasets/text", split)[best.item]
        assert (best.path, best.item, best.split, best.position) == (origin.path, origin.item, split, origin.position)
        assert best.activations[best.position] == best.activation == feature.max
        assert best.token == tokenizer.decode(window[best.position])
        assert best.text in "".join(best.tokens) == tokenizer.decode(window)
        assert list(feature.neighbours) == (directions @ directions[latent]).topk(9).indices[1:].tolist()
        logits = model.lm_head(model.transformer.ln_f(1000 * sae.W_dec[latent]))
        assert next(iter(feature.promotes)) == read_token(tokenizer, int(logits.argmax()))
        assert next(iter(feature.suppresses)) == read_token(tokenizer, int(logits.argmin()))
    assert (features[-1].number, features[0].label, len(list(features))) == (99, None, 100)
    with pytest.raises(IndexError, match="no feature 100"):
        features[100]


@pytest.mark.parametrize("architecture", ["topk", "matryoshka", "gated"])
def test_rare_features_search_further_rows(array_bench, architecture):
    array_bench.settings["saes"]["s"] |= {"report_rows": 512, "rare_rows": 0, "architecture": architecture}
    array_bench.build("features")
    before = table(array_bench, "features")
    assert set(before["rows"]) == {512}
    array_bench.settings["saes"]["s"]["rare_rows"] = 100_000
    assert array_bench.build("features") == ["features/s"]
    after, is_rare, codes = table(array_bench, "features"), before["count"] < 32, all_codes(array_bench, "rows/x")[0]
    assert 0 < is_rare.sum() < 64
    assert after[~is_rare][["count", "rows"]].equals(before[~is_rare][["count", "rows"]])
    assert after["rows"][is_rare].between(8100, 8192).all()
    assert after["count"][is_rare].to_numpy() == pytest.approx((codes != 0).sum(0).numpy()[is_rare], abs=6)
    assert set(table(array_bench, "examples").path) == {"rows.npy"}


def write_digits(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(" ".join(map(str, range(1000, 1500))))


def test_densities_are_those_of_all_the_data_and_not_of_the_holdout(text_bench):
    write_digits(text_bench.root / "other/digits.txt")
    del text_bench.settings["datasets"]["text"]["val_fraction"]
    text_bench.settings["datasets"]["text"]["val_path"] = "other"
    text_bench.settings["saes"]["s"] |= {"report_rows": 2048}
    text_bench.build("features")
    codes, places = all_codes(text_bench, "lm/resid")
    fires, is_held_out = (codes != 0).numpy(), np.array([split == "val" for split, _ in places])
    true, found = fires.mean(0), table(text_bench, "features").density.to_numpy()
    error = np.sqrt(true / 2048)
    assert (abs(fires[is_held_out].mean(0) - true) > 10 * error).any()
    assert (abs(found - true) <= 4 * error).all()


def test_a_shift_on_new_data_is_listed_though_none_of_it_is_held_out(text_bench):
    tiny.write_texts(text_bench.root / "other", [99])
    del text_bench.settings["datasets"]["text"]["val_fraction"]
    text_bench.settings["datasets"]["text"]["val_path"] = "other"
    text_bench.settings["saes"]["s"]["on_new_data"] = "continue"
    text_bench.build("saes")
    before = (all_codes(text_bench, "lm/resid")[0] != 0).numpy().mean(0)
    write_digits(text_bench.root / "text/digits.txt")
    text_bench.build("saes")
    now = (all_codes(text_bench, "lm/resid")[0] != 0).numpy().mean(0)
    top = json.loads((text_bench.store / "saes/s/lineage.json").read_text())["shifted"][0]
    assert (top["before"], top["now"]) == pytest.approx((before[top["feature"]], now[top["feature"]]), abs=0.005)
    assert top["now"] > 1.3 * top["before"]


@pytest.mark.parametrize("standardize", [False, True])
@torch.no_grad()
def test_the_output_score_is_that_of_a_whole_steered_pass(text_bench, gpt2, standardize):
    text_bench.settings["saes"]["s"]["standardize"] = standardize
    text_bench.build("features")
    probe = load_sae(text_bench.store / "saes/s").attach(AutoModelForCausalLM.from_pretrained(gpt2))
    amount = 10 * float(probe.codes("In my experience,")[0, -1].max())
    for feature in [each for each in probe.features if each.density][:12]:
        promoted = probe.model.lm_head(probe.model.transformer.ln_f(1000 * probe.sae.W_dec[feature.number])).topk(20)
        probe.steer(feature, amount, positions=[-1])
        probabilities = probe.run("In my experience,")[0, -1].double().softmax(0)
        probe.reset()
        best = probabilities[promoted.indices].max()
        assert feature.steers == pytest.approx(float(best * (1 - (probabilities > best).float().mean())), rel=1e-3)


def test_each_feature_says_how_well_other_seeds_reproduce_it(array_bench):
    array_bench.settings["saes"]["s"]["sweep"] = {"k": [2, 3], "seed": [0, 1, 2]}
    array_bench.build("saes")
    array_bench.materialize("features/s__k3__seed1")
    own, *others = (load_sae(array_bench.store / f"saes/s__k3__seed{seed}").W_dec for seed in (1, 0, 2))
    best = torch.stack([torch.cosine_similarity(own[:, None], other[None], dim=2).amax(1) for other in others])
    found = table(array_bench, "features", "s__k3__seed1")
    assert found.seed_cosine.to_numpy() == pytest.approx(best.mean(0), abs=1e-5)
    assert found.reproduced.tolist() == (best >= 0.7).float().mean(0).tolist()


def test_pictures_come_with_their_examples(image_bench):
    image_bench.build("features")
    features = open_features(image_bench.store / "features/s")
    feature = max(features, key=lambda feature: feature.density)
    assert feature.examples[0].image.size == (32, 32)
    assert set(feature.tokens) <= {"red", "blue"}
    assert feature.steers is None
    assert feature in features.search(feature.examples[0].path)


def test_a_word_of_several_tokens_is_found(text_bench):
    for seed in range(4):
        (text_bench.root / f"text/sea{seed}.txt").write_text(tiny.prose(50 + seed).replace(".\n", " Queequeg 1851.\n"))
    text_bench.build("features")
    features = open_features(text_bench.store / "features/s")
    for query in ("queequeg", "1851"):
        examples = features.search(query)[0].examples
        assert query in {words_of(each.tokens)[each.position].lower() for each in examples if len(each.token) < 4}
    assert [features.search(query)[0].number for query in ("7", "#7")] == [7, 7]
    assert features.search("no-such-word") == features.search(" ") == []
    assert len(features.search("sea", limit=2)) == 2


def test_the_order_of_matches():
    cases = [("sperm whale", []), ('"ship", "whale"', ["ship"]), ('"ship"; near "whale"', []), ("", ["whales"])]
    cases += [('"whale", "ship"', ["whale"]), ("starts of rare words", ["whale"])]
    assert [rank("Whale", 5, label, words, []) for label, words in cases] == [1, 4, 5, 5, 1, 2]
    assert rank("ship", 5, 'words like "sent", "ship"', ["ship"], []) == 2
    assert rank("whale", 5, 'mixed words such as "Whale", "II"', ["whale"], []) == 2
    assert rank("the whale", 5, "", ["whale"], []) == rank("the", 5, "", ["the"], []) == 2
    assert [rank(query, 4312, "white whale", [], ["moby.txt"]) for query in ("4,312", "moby whale", "white shark")] == [
        0,
        6,
        MISSED,
    ]


def test_characters_split_over_tokens_read_properly(gpt2):
    tokenizer, text = AutoTokenizer.from_pretrained(gpt2), "kalo é日本 🙂 mine"
    ids = tokenizer(text)["input_ids"]
    pieces = read_passage(tokenizer, ids)
    assert ("".join(pieces), len(pieces)) == (text, len(ids))
    assert "" in pieces
    assert [read_token(tokenizer, token) for token in tokenizer("é")["input_ids"]] == ["\\xc3", "\\xa9"]
    tokens = ["Que", "eque", "g", ",", " caf", "", "é", "", " 🙂", "\n", ""]
    assert words_of(tokens) == ["Queequeg"] * 3 + [","] + ["café"] * 3 + ["🙂"] * 2 + ["\n"] * 2
    assert words_of(["हि", "ं", "दी", " में"]) == ["हिंदी"] * 3 + ["में"]
    assert excerpt(tokens, 5, 2, 2) == (", caf", "é", " 🙂")


def test_every_token_has_a_word():
    random = np.random.default_rng(0)
    for _ in range(300):
        tokens = random.choice(["", "a", " b", ".", " ", "x" * 20], random.integers(0, 9)).tolist()
        words = words_of(tokens)
        assert all(token.strip() in word for token, word in zip(tokens, words, strict=True))


def test_outlier_rows_are_examples_only_of_the_latent_that_explains_them(array_bench):
    rows = np.load(array_bench.root / "rows.npy")
    rows[::400] = 60 * np.linalg.norm(rows, axis=1).mean() * np.eye(32)[0] + 8 * (rows[::400] - rows.mean(0))
    np.save(array_bench.root / "rows.npy", rows)
    array_bench.settings["saes"]["s"]["architecture"] = "batchtopk"
    array_bench.build("features")
    codes, found = load_sae(array_bench.store / "saes/s").encode(rows), table(array_bench, "features")
    is_typical, lengths = np.arange(len(rows)) % 400 > 0, load_sae(array_bench.store / "saes/s").W_dec.norm(dim=1)
    assert (codes[~is_typical].amax(0) > codes[is_typical].amax(0)).sum() > 10
    explains = codes * lengths > 0.25 * torch.from_numpy(rows - np.median(rows, 0)).norm(dim=1, keepdim=True)
    assert 1 <= explains[~is_typical].any(0).sum() <= 3
    expected = (codes * (explains | torch.from_numpy(is_typical)[:, None])).amax(0)
    assert found["max"].to_numpy() == pytest.approx(expected, rel=1e-2, abs=1e-2)
