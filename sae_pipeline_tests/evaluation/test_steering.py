"""Generating, and steering that chooses its own features and amounts."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from transformers import AutoModelForCausalLM, BertTokenizer

from sae_pipeline import load_sae
from sae_pipeline.analysis.inference.steering import choosing
from sae_pipeline.analysis.inference.steering.concept import Concept, mentions
from sae_pipeline.errors import ConfigError

PROMPT = "kalo mine"


@pytest.fixture
def probe(built):
    with load_sae(built.store / "saes/output").attach() as attached:
        yield attached


def test_greedy_text_is_that_of_transformers_with_and_without_edits(probe):
    ids, texts = probe.token_ids(PROMPT), []
    for _ in range(2):
        made = probe.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, pad_token_id=0)
        texts.append(probe.generate(PROMPT, max_new_tokens=12, temperature=0))
        assert texts[-1] == probe.tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)
        probe.steer(3, 40.0)
    assert texts[0] != texts[1]


def test_a_seed_fixes_the_text_and_leaves_torchs_own_generator(probe):
    state = torch.get_rng_state()
    assert probe.generate(PROMPT, seed=0) == probe.generate(PROMPT, seed=0) != probe.generate(PROMPT, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ConfigError, match="more than the 64"):
        probe.generate(PROMPT, max_new_tokens=100)


def perplexity(probe, plain_model):
    ids = probe.token_ids(PROMPT).expand(64, -1)
    torch.manual_seed(0)
    lengths = {"max_new_tokens": 20, "min_new_tokens": 20}
    made = probe.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, pad_token_id=0, **lengths)
    logits = plain_model(made).logits[:, -21:-1].detach()
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), made[:, -20:].flatten()).exp())


def test_with_no_amount_a_feature_is_steered_as_far_as_stays_fluent(probe, gpt2):
    plain_model = AutoModelForCausalLM.from_pretrained(gpt2)
    unsteered = perplexity(probe, plain_model)
    steering = probe.steer(3)
    assert list(steering) == [3]
    assert 1.1 < perplexity(probe, plain_model) / unsteered < 3
    steered = probe.run(PROMPT)
    probe.reset()
    assert probe.steer(3, steering[3]) == pytest.approx(steering)
    torch.testing.assert_close(probe.run(PROMPT), steered)
    assert "times the unsteered perplexity" in str(steering)


def test_a_concept_is_brought_up_more_often(probe):
    def count():
        return sum(probe.generate(PROMPT, seed=seed).count(" rivo") for seed in range(40))

    before = count()
    with torch.inference_mode():
        steering = probe.steer("rivo")
    assert count() > 2 * before + 4
    assert 1 < len(steering) <= choosing.MOST_FEATURES
    assert min(steering.values()) > 0
    assert all(each.grad is None for each in probe.model.parameters())


def test_a_concept_that_the_dictionary_lacks_is_refused_and_leaves_no_edit(probe):
    plain = probe.run(PROMPT)
    with pytest.raises(ConfigError, match="has nothing for 'QUIZ'"):
        probe.steer("QUIZ")
    with pytest.raises(ConfigError, match="chooses the amounts itself"):
        probe.steer("rivo", 3)
    with pytest.raises(ConfigError, match="concept is empty"):
        probe.steer(" ")
    assert torch.equal(probe.run(PROMPT), plain)


def test_a_model_that_writes_no_text_says_so(built):
    probe = load_sae(built.store / "saes/vision").attach()
    with pytest.raises(ConfigError, match="Give the features and their amount"):
        probe.steer(3)
    with pytest.raises(ConfigError, match="does not predict the next token"):
        probe.generate("a")


@pytest.mark.parametrize("seed", range(3))
def test_the_amounts_are_the_best_ones_that_are_not_negative(seed):
    random = np.random.default_rng(seed)
    decoder, gradients, direction = (random.normal(size=shape) for shape in ((12, 20), (50, 20), 20))
    is_usable = (decoder @ direction > 0) & (np.arange(12) > 0)
    found = choosing.choose_features(*map(torch.tensor, (decoder, np.arange(12) > 0, direction, gradients)))
    fisher = gradients.T @ gradients / 50 + 0.3 * np.mean(gradients**2) * np.eye(20)

    def loss(amounts):
        vector = amounts @ decoder
        return vector @ fisher @ vector / 2 - direction @ vector

    best = minimize(loss, np.zeros(12), bounds=[(0, None if usable else 0) for usable in is_usable], tol=1e-12).x
    assert [found.get(number, 0) for number in range(12)] == pytest.approx(best, abs=1e-4)


def test_a_mention_is_a_whole_word():
    assert mentions(["sea", "ocean"], ["The Seas rose", "a season", "research", "oceanic", "overseas"]) == 2


def test_a_concept_has_its_words_forms_and_no_other_word_that_is_near():
    words = ["[UNK]", "wine", "wines", "music", "beer", "w"]
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    assert Concept("the wine", tokenizer, torch.ones(len(tokenizer), 4)).words == ["wine", "wines"]
