"""Effects against least squares, and error rates against simulation."""

import numpy as np
import pytest
from scipy import sparse, stats

from sae_pipeline.analysis.studies.association import Effect, LengthAdjusted, are_discoveries
from sae_pipeline.analysis.studies.choosing import choose_patterns
from sae_pipeline.analysis.studies.corpus import _ranges
from sae_pipeline.analysis.studies.duplicates import Signer, clusters_of, draws_of
from sae_pipeline.analysis.studies.label_check import estimated_marks
from sae_pipeline.analysis.studies.lengths import Lengths, most_telling
from sae_pipeline.analysis.studies.prediction import auroc, explained
from testbed import tiny


def independent(lengths):
    return LengthAdjusted(Lengths(lengths), np.arange(len(lengths)), np.ones(len(lengths)))


def test_an_effect_is_the_coefficient_of_a_regression_with_length():
    random = np.random.default_rng(0)
    lengths = random.lognormal(4, 1, 400)
    has_it = random.random(400) < lengths / 300
    stars = np.log(lengths) + 0.7 * has_it + random.normal(size=400)
    curves = Lengths(lengths).curves(400).toarray()

    def coefficient(x, y):
        return np.linalg.lstsq(np.c_[x, curves], y.astype(float))[0][0]

    documents, is_high = independent(lengths), stars > 4.5
    assert documents.effect(has_it, stars, is_group=False).effect == pytest.approx(coefficient(has_it, stars))
    assert documents.effect(has_it, is_high * 1.0, is_group=True).effect == pytest.approx(coefficient(is_high, has_it))


def test_intervals_cover_the_true_gap():
    random = np.random.default_rng(0)
    documents, covered = independent(random.lognormal(4, 1, 600)), 0
    for _ in range(300):
        group = random.random(600) < 0.3
        effect = documents.effect(random.random(600) < 0.1 + 0.15 * group, group * 1.0, is_group=True)
        covered += effect.low < 0.15 < effect.high
    assert 0.93 < covered / 300 < 0.995


@pytest.mark.parametrize("case", ["length", "copies", "rare"])
def test_no_confounder_makes_a_feature_significant(case):
    random = np.random.default_rng(1)
    clusters = np.repeat(np.arange(800), random.choice([1, 1, 1, 30], 800) if case == "copies" else 1)
    lengths = random.lognormal(4, 1, 800)
    documents = LengthAdjusted(Lengths(lengths[clusters]), clusters, 1 / np.bincount(clusters)[clusters])
    p_values = []
    for _ in range(300):
        if case == "length":
            x, y = (
                random.random(800) < 1 - np.exp(-lengths / 200),
                lengths > np.quantile(lengths, random.uniform(0.2, 0.8)),
            )
        else:
            x, y = random.random((2, 800)) < (0.03 if case == "rare" else 0.3)
        p_values.append(documents.effect(x[clusters], y[clusters] * 1.0, is_group=True).p)
    assert np.mean(np.array(p_values) < 0.05) < 0.075


def test_a_column_that_is_the_length_has_no_effect():
    lengths = np.repeat([10.0, 20, 30], 100)
    assert independent(lengths).effect(np.arange(300) % 7 == 0, lengths, is_group=False).p == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_measure_and_the_steps_behind_a_column_are_found(seed):
    random = np.random.default_rng(seed)
    measures = (random.lognormal(4, 1, (500, 1)) * random.uniform(1, 1.3, (500, 4))).round()
    classes = np.digitize(measures[:, seed], [30.5, 90.5])[:, None] == np.arange(3)
    measure, steps = most_telling(measures, classes * 1.0)
    documents = LengthAdjusted(Lengths(measures[:, measure], steps), np.arange(500), np.ones(500))
    assert measure == seed
    assert not documents.residual(classes[:, 1] * 1.0).any()


def test_discoveries_need_the_predicted_sign():
    effects = [Effect(1, 0, 2, p) for p in (0.001, 0.02, 0.04, 0.0001)]
    assert are_discoveries(effects, [1, 1, 1, -1]) == [True, True, False, False]


def test_features_that_say_the_same_are_one_pattern():
    random = np.random.default_rng(0)
    group = random.random(1000) < 0.5
    codes = (random.random((1000, 8)) < 0.1) * random.uniform(1, 2, (1000, 8))
    codes[:, :4] *= group[:, None]
    codes[:, 1] = codes[:, 0] * (random.random(1000) < 0.9)
    labels = [None, None, '"whale", "whales"', 'text about "whale"', *[None] * 4]
    documents = independent(np.ones(1000))
    patterns = choose_patterns(sparse.csc_array(codes), group[:, None] * 1.0, documents, np.eye(8), labels)
    assert sorted(sorted(each.features) for each in patterns) == [[0, 1], [2, 3]]


def clustered(texts):
    signatures, keys = zip(*map(Signer(texts).sign, texts), strict=True)
    clusters = clusters_of(np.array(signatures))
    return clusters, draws_of(np.array(keys, np.uint64), clusters)


def test_copies_and_near_copies_share_a_cluster_and_a_draw_that_new_data_leaves():
    texts = [tiny.prose(seed, 300) for seed in range(400)]
    texts[:4] = [texts[9], texts[9].upper().replace("\n", "  "), f"{texts[9]} 123", "😀"]
    clusters, draws = clustered(texts)
    assert np.flatnonzero(np.bincount(clusters)[clusters] > 1).tolist() == [0, 1, 2, 9]
    assert len(set(draws[[0, 1, 2, 9]])) == 1
    assert stats.kstest(draws[4:], "uniform").pvalue > 0.01
    assert clustered(texts[:100])[1].tolist() == draws[:100].tolist()


def test_a_shared_footer_makes_no_copies_and_a_filled_in_form_does():
    footer = tiny.prose(1000, 900)
    letters = [f"{tiny.prose(seed, 110)} {footer}" for seed in range(300)]
    forms = [f"Dear customer {number}, {tiny.prose(2000, 200)}" for number in range(100)]
    clusters, _ = clustered(letters + forms)
    assert (len(set(clusters[:300])), len(set(clusters[300:]))) == (300, 1)


def test_a_label_that_means_something_else_gets_no_effect_from_its_feature():
    random = np.random.default_rng(0)
    group = random.random(4000) < 0.5
    has_it = random.random(4000) < 0.05 + 0.3 * group
    documents, gaps = independent(np.ones(4000)), []
    kept_share = has_it[~group].mean() / has_it[group].mean()
    for _ in range(100):
        # The label fits the feature's documents outside the group more often, which cancels the gap.
        fits = has_it & (random.random(4000) < np.where(group, kept_share, 1))
        asked = np.r_[
            random.choice(np.flatnonzero(has_it), 100, False), random.choice(np.flatnonzero(~has_it), 200, False)
        ]
        gaps.append(documents.effect(estimated_marks(has_it, asked, fits[asked] * 1.0), group * 1.0, is_group=True))
    assert abs(np.mean([each.effect for each in gaps])) < 0.01
    assert np.mean([each.p < 0.05 for each in gaps]) <= 0.08
    assert estimated_marks(has_it, asked, has_it[asked] * 1.0).tolist() == has_it.tolist()


def test_explained_shares_are_near_the_truth():
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 5)) + 3
    y = (x[:, 0] + random.normal(size=4000))[:, None]
    for inputs in (x, sparse.csr_array(x)):
        assert explained(inputs[:2000], y[:2000], inputs[2000:], y[2000:], are_groups=False) == pytest.approx(
            0.5, abs=0.04
        )
    scores, group = x[:, 0].round(), y[:, 0] > 3
    pairs = stats.mannwhitneyu(scores[group], scores[~group]).statistic
    assert auroc(scores, group) == pytest.approx(pairs / group.sum() / (~group).sum())


@pytest.mark.parametrize("seed", range(5))
def test_ranges(seed):
    starts, counts = np.random.default_rng(seed).integers(0, 9, (2, 12))
    expected = [at for start, count in zip(starts, counts, strict=True) for at in range(start, start + count)]
    assert _ranges(starts, starts + counts).tolist() == expected
