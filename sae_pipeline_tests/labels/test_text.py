"""The built-in labels for text, on planted rules."""

import numpy as np
import pandas as pd
import pytest

from sae_pipeline import open_features
from sae_pipeline.analysis.features.embedder import Embedder
from sae_pipeline.analysis.features.words import words_of
from sae_pipeline.analysis.labels.samples import Evidence, Sampled, Spots
from sae_pipeline.analysis.labels.text.labeller import TextLabeller
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import ConfigError
from testbed import tiny

PLAIN = [f" {word}" for word in tiny.prose(0, 4000).replace(".", "").split()]
SAD = (" grief", " sadness", " sorrow")


@pytest.fixture(scope="module")
def planted(embedder):
    """A labeller, and its texts. Every fifth is about bombs."""
    random = np.random.default_rng(0)
    special = [" special", ' "; x', "?", " in", " in", *SAD, " un", "\n"] * 8
    words = [*PLAIN, *special, *(f" {n}" for n in range(60)), *(f"{word}ing" for word in PLAIN[:60])]
    texts = {}
    for number in range(300):
        tokens = random.choice(words, 40).tolist()
        tokens = [
            token.strip() if before == " un" else token for before, token in zip(["", *tokens], tokens, strict=False)
        ]
        tokens[-4:] = [" in", " car", " bomb", " blast"] if number % 5 == 0 else [" in", *tokens[-3:]]
        texts[number] = {"tokens": tokens, "prompt": None, "roles": None}
    return TextLabeller(texts, Embedder(Pretrained(str(embedder), None, "embedder"))), texts


def sampled(places):
    """From (context, position, activation). The later half of the contexts is unseen."""
    spots = Spots(*map(np.array, zip(*places, strict=True)))
    seen = spots.only((spots.contexts < 150) & (spots.activations > 0))
    strongest = seen.only(np.argsort(-seen.activations, kind="stable")[:12])
    return Sampled(0, seen.only(slice(64)), spots.only(spots.contexts >= 150), strongest)


@pytest.mark.parametrize(
    ("fires", "expected"),
    [
        (lambda words, at: words[at] == " special", '"special"'),
        (lambda words, at: words[at] == "?", '"?"'),
        (lambda words, at: words[at - 1] == ' "; x' and words[at][:1] == " ", 'words after "\\"; x"'),
        (lambda words, at: words[at - 1] == "\n", "words at the start of a line"),
        (lambda words, at: words[at - 1 : at + 1] == [" car", " bomb"], '"bomb" after "car"'),
        (lambda words, at: words[at][:1] == " " and words[at][1:].isdigit(), "numbers such as"),
        (lambda words, at: words[at][:1] == " " and words[at].endswith("ing"), "words ending in -ing such as"),
        (lambda words, at: words[at] == " un", '"un" at the start of words such as'),
        (lambda words, at: words[at] in SAD, "sadness: "),
    ],
)
def test_a_planted_rule_is_named_and_scores_on_other_text(planted, fires, expected):
    labeller, texts = planted
    label = labeller.label(sampled((n, at, float(fires(texts[n]["tokens"], at))) for n in texts for at in range(1, 39)))
    assert label.label.startswith(expected)
    assert label.label == expected or expected.endswith((" as", ": "))
    assert (label.score > 0.95, label.reliable) == (True, True)


def test_the_strongest_examples_lead_whatever_the_weak_ones_are(planted):
    labeller, texts = planted
    strengths = {" special": 10.0} | {f"{word}ing": 3.0 for word in PLAIN[:60]}
    places = ((n, at, strengths.get(texts[n]["tokens"][at], 0.0)) for n in texts for at in range(1, 39))
    assert labeller.label(sampled(places)).label == '"special"'


def test_a_pooled_feature_is_named_by_its_topic_and_no_function_word(planted):
    labeller, texts = planted
    label = labeller.label(sampled((number, -1, float(number % 5 == 0)) for number in texts))
    assert label.label.startswith("text about ")
    assert "bomb" in label.label
    assert '"in"' not in label.label
    assert label.score > 0.99


def test_a_label_that_fits_the_near_misses_too_is_unreliable(planted):
    """The feature fires on few of the `special`s, for a reason that the label does not give."""
    labeller, texts = planted
    specials = [(n, at) for n in texts for at in range(1, 39) if texts[n]["tokens"][at] == " special"]
    label = labeller.label(sampled((*place, float(order % 3 == 0)) for order, place in enumerate(specials)))
    assert (label.label, label.reliable) == ('"special"', False)


def against_random_text(own, evidence):
    random, contexts = np.random.default_rng(own.feature), own.unseen.contexts
    positions = [random.integers(1, len(evidence.texts[each]["tokens"])) for each in contexts]
    firing = own.unseen.only(own.unseen.activations > 0)
    return own._replace(unseen=Spots(*map(np.append, firing, (contexts, positions, np.zeros(len(contexts))))))


def test_the_trials_hold_near_misses_and_labels_beat_shuffled_ones(text_bench):
    text_bench.build("labels")
    folder = text_bench.store / "features/s"
    features, evidence = open_features(folder), Evidence(Artifact(folder))
    samples = pd.read_parquet(folder / "samples.parquet")
    fired = samples[samples.activation > 0].groupby(["context", "position"]).feature.apply(set).to_dict()
    of_neighbours, of_its_words = [], []
    for feature in features:
        own = {words_of(each.tokens)[each.position] for each in feature.examples[:12]}
        misses = samples[(samples.feature == feature.number) & (samples.activation == 0)]
        for place in zip(misses.context, misses.position, strict=True):
            of_neighbours.append(bool(fired.get(place, set()) & set(feature.neighbours)))
            of_its_words.append(words_of(evidence.texts[place[0]]["tokens"])[place[1]] in own)
    assert np.mean(of_neighbours) > 0.3
    assert np.mean(of_its_words) > 0.25

    scored = [each for each in features if each.score is not None]
    labeller = TextLabeller(evidence.texts, None)
    own = [evidence.of(each.number) for each in scored]
    shuffled = [labeller.judge(labeller.describe(other), each).score for each, other in zip(own, own[7:], strict=False)]
    against_random = np.mean([labeller.label(against_random_text(each, evidence)).score for each in own])
    # A random model's features have little to name, and near misses are harder than random text.
    assert against_random - 0.03 > np.mean([each.score for each in scored]) > np.mean(shuffled) + 0.02
    assert np.mean(shuffled) == pytest.approx(0.5, abs=0.04)
    assert {each.by for each in scored} == {"embedded"}


def test_without_its_default_embedder_a_build_goes_on_and_tries_again(text_bench, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr("sae_pipeline.config.labels.DEFAULT_EMBEDDER", "/nowhere")
        text_bench.build()
        assert "search goes by words alone" in text_bench.manifest("labels/s")["warnings"][0]
        assert open_features(text_bench.store / "features/s")[0].label
    assert text_bench.build() == ["labels/s", "reports/s"]
    assert open_features(text_bench.store / "features/s").searches_by_meaning
    text_bench.settings["saes"]["s"]["labels"] = {"embedder": False}
    assert text_bench.build() == ["labels/s", "reports/s"]
    assert (text_bench.build(), text_bench.manifest("labels/s")["warnings"]) == ([], [])
    assert not open_features(text_bench.store / "features/s").searches_by_meaning
    text_bench.settings["saes"]["s"]["labels"] = {"embedder": "./absent"}
    with pytest.raises(ConfigError, match=r"saes\.s\.labels\.embedder"):
        text_bench.build()
