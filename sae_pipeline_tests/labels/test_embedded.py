"""The labels that need no chat model."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import mannwhitneyu
from transformers import AutoModel, AutoProcessor

from sae_pipeline import load_sae, open_activations, open_features
from sae_pipeline.analysis.labels.cues import CueLabeller
from sae_pipeline.analysis.labels.samples import Evidence, Label, Spots
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from testbed import tiny


def labels(bench):
    return pd.read_parquet(bench.store / "labels/s/labels.parquet")


def test_the_score_is_the_auroc_and_chance_is_unreliable():
    random, passed = np.random.default_rng(0), []
    trials = Spots(np.zeros(44), np.zeros(44), np.r_[np.ones(20), np.zeros(24)])
    for _ in range(300):
        fits = random.integers(0, 3, 44)
        judged, test = Label.judged("x", fits, trials), mannwhitneyu(fits[:20], fits[20:], False, "greater")
        assert judged.score == pytest.approx(test.statistic / 20 / 24)
        assert judged.reliable == (test.pvalue < 0.05)
        passed.append(judged.reliable)
    assert 0.02 < np.mean(passed) < 0.09
    assert Label.judged("x", np.ones(44), trials) == ("x", 0.5, False)
    assert Label.judged("x", np.arange(26), trials.only(slice(18, None))) == ("x", None, False)


@pytest.mark.parametrize(
    ("fires", "expected"),
    [
        (lambda words, at: words[at] == " whale", '"whale"'),
        (lambda words, at: words[at - 1] == ' "; x', 'after "\\"; x"'),
        (lambda words, at: words[at][1].isdigit(), "numbers"),
        (lambda words, at: words[at].endswith("ing"), "words in -ing"),
    ],
)
def test_a_planted_rule_is_named_and_scores_on_other_text(fires, expected):
    random = np.random.default_rng(0)
    plain = [f" {word}" for word in tiny.prose(0, 2000).replace(".", "").split()]
    words = [*plain, *[" whale", ' "; x'] * 5, *(f" {n}" for n in range(30)), *(f"{word}ing" for word in plain[:30])]
    texts = {n: {"tokens": random.choice(words, 40).tolist(), "prompt": None, "roles": None} for n in range(200)}
    places = [(n, at, float(fires(texts[n]["tokens"], at))) for n in texts for at in range(1, 40)]
    spots, labeller = Spots(*map(np.array, zip(*places, strict=True))), CueLabeller(texts)
    label = labeller.write(spots.only((spots.contexts < 100) & (spots.activations > 0)).only(slice(64)))
    unseen = spots.only(spots.contexts >= 100)
    assert label == expected
    assert Label.judged(label, labeller.fits(label, unseen), unseen).score > 0.99


def test_labels_beat_the_same_labels_shuffled(text_bench):
    text_bench.build("labels")
    table, evidence = labels(text_bench).dropna(subset="score"), Evidence(Artifact(text_bench.store / "features/s"))
    labeller, shuffled = CueLabeller(evidence.texts), []
    for feature, label in zip(table.feature, np.roll(table.label, 7), strict=True):
        trials = evidence.of(feature).unseen
        shuffled.append(Label.judged(label, labeller.fits(label, trials), trials).score)
    assert table.score.mean() > 0.62
    assert np.mean(shuffled) == pytest.approx(0.5, abs=0.04)
    best = open_features(text_bench.store / "features/s")[int(table.feature[table.score.idxmax()])]
    assert (best.by, best.reliable, best.score) == ("embedded", True, table.score.max())


def test_after_continuing_only_changed_features_are_labelled_again(text_bench, monkeypatch):
    monkeypatch.setattr(
        "sae_pipeline.dictionary.training.warm_start._FAMILIAR", 0
    )  # to a random model, no text is news
    text_bench.settings["saes"]["s"] |= {"on_new_data": "continue", "rows": 128 * 320}
    text_bench.build("labels")
    old, before = load_sae(text_bench.store / "saes/s").W_dec, labels(text_bench)
    for number in range(1, 5):
        (text_bench.root / f"text/digits{number}.txt").write_text(" ".join(str(1000 * number + n) for n in range(99)))
    text_bench.build("features")
    with pytest.warns(UserWarning, match="labels are of another version"):
        assert open_features(text_bench.store / "features/s")[0].label is None
    text_bench.build("labels")
    after, work = labels(text_bench), text_bench.manifest("labels/s")["work"]
    has_turned = (torch.cosine_similarity(old, load_sae(text_bench.store / "saes/s").W_dec) < 0.89).numpy()
    has_turned &= after.label.notna().to_numpy()
    assert 0 < has_turned.sum() <= work["computed"] < work["reused"]
    assert (after.label == before.label).sum() >= work["reused"]
    assert (after.label != before.label)[has_turned].mean() > 0.9


@torch.no_grad()
def embedded_words(folder, words):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder).tokenizer
    ids = tokenizer([f"a photo of {word}." for word in words], padding="max_length", max_length=32, return_tensors="pt")
    return torch.nn.functional.normalize(model.get_text_features(input_ids=ids["input_ids"]).pooler_output)


def test_directions_in_a_joint_space_are_named_by_the_models_own_text_tower(image_bench, siglip, monkeypatch):
    monkeypatch.setattr("sae_pipeline.config.labels.DEFAULT_CLIP", "/nowhere")
    words = ["kalo", "mine", "suta", "rivo", "pedu"]
    image_bench.settings["activations"]["vit"] |= {"model": siglip, "sites": {"late": "vision_model.head"}}
    image_bench.settings["saes"]["s"] |= {"latents": 8, "k": 2, "eval_items": 0, "labels": {"vocabulary": words}}
    image_bench.build("labels")
    unit, table = torch.nn.functional.normalize, labels(image_bench).dropna(subset="label")
    mean = open_activations(image_bench.store / "memmaps/vit/late").stats.mean
    best = (
        (unit(load_sae(image_bench.store / "saes/s").W_dec) + unit(mean, dim=0)) @ embedded_words(siglip, words).T
    ).argmax(1)
    assert len(table) > 2
    assert [label.split(", ")[0] for label in table.label] == [words[best[each]] for each in table.feature]


def test_other_models_features_are_named_by_their_pictures(image_bench, siglip, monkeypatch):
    tiny.write_images(image_bench.root / "images", range(24, 90))
    (image_bench.root / "words.txt").write_bytes("red\r\n\r\nblue \r\n".encode("utf-8-sig"))
    image_bench.settings["saes"]["s"]["labels"] = {"vocabulary": "words.txt"}
    image_bench.build("features")
    with monkeypatch.context() as offline:
        offline.setattr("sae_pipeline.config.labels.DEFAULT_CLIP", "/nowhere")
        assert "reports/s" in image_bench.build()
    assert "have no labels yet" in image_bench.manifest("labels/s")["warnings"][0]
    assert image_bench.build() == ["labels/s", "reports/s"]
    assert set(labels(image_bench).by.dropna()) == {str(siglip)}

    def colours(self, pictures):  # a tower that knows them
        return np.array([np.asarray(Image.open(io.BytesIO(each))).mean((0, 1))[[0, 2]] for each in pictures])

    monkeypatch.setattr("sae_pipeline.analysis.labels.pictures.Towers.words", lambda self, words: np.eye(2))
    monkeypatch.setattr("sae_pipeline.analysis.labels.pictures.Towers.pictures", colours)
    image_bench.materialize("labels/s", Runtime(force=True))
    pure = [each for each in open_features(image_bench.store / "features/s") if len(each.tokens) == 1 and each.score]
    assert len(pure) > 10
    assert np.mean([each.label == each.tokens[0] for each in pure]) > 0.9
    assert np.mean([each.score for each in pure]) > 0.7
