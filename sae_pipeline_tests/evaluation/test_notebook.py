"""An attached SAE as a notebook uses it."""

from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sae_pipeline import load_sae, open_features
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.activations.references import signals

TEXT = "kalo mine suta rivo pedu"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
TEMPLATE = "{% for m in messages %}<|endoftext|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.fixture
def probe(built):
    return load_sae(built.store / "saes/output").attach()


def after_the_site(probe, inputs=TEXT):
    return signals(probe.model.transformer.h[2], lambda: probe.run(inputs))["input"]


def test_it_stays_until_it_is_detached_and_then_refuses_edits(probe):
    plain = probe.run(TEXT)
    probe.steer(3, 20)
    assert not torch.allclose(probe.model(probe.token_ids(TEXT)).logits, plain, atol=0.1)
    with pytest.warns(UserWarning, match="still edits it"):
        probe.sae.attach(probe.model).detach(everything=True)
    torch.testing.assert_close(probe.run(TEXT), plain)
    with pytest.raises(ConfigError, match="detached"):
        probe.ablate(3)


@pytest.mark.parametrize(
    ("positions", "wanted"),
    [(None, slice(1, None)), ([-1], [-1]), (0, [0]), (np.array([2, -2]), [2, -2]), (slice(-3, None), slice(-3, None))],
)
def test_steering_adds_the_direction_at_its_positions_in_each_text(probe, positions, wanted):
    texts = [TEXT, f"{TEXT} {TEXT}"]
    alone = [after_the_site(probe, text)[0] for text in texts]
    probe.steer(3, 8.0, positions=positions)
    for steered, x in zip(after_the_site(probe, texts), alone, strict=True):
        x[wanted] += 8 * probe.sae.W_dec[3]
        torch.testing.assert_close(steered[: len(x)], x, **CLOSE)


def test_each_edit_keeps_to_its_own_positions(probe):
    sae, x = probe.sae, after_the_site(probe)[0]
    codes, wanted = sae.encode(x), x.clone()
    first, second = int(codes[1].argmax()), int(codes[2].argmax())
    probe.ablate(first, 1)
    probe.scale(second, 3, [2])
    probe.clamp(0, 5, positions=[3])
    probe.splice(positions=[4])
    wanted[1] -= codes[1, first] * sae.W_dec[first]
    wanted[2] += 2 * codes[2, second] * sae.W_dec[second]
    wanted[3] += (5 - codes[3, 0]) * sae.W_dec[0]
    wanted[4] = sae(x[4])
    torch.testing.assert_close(after_the_site(probe)[0], wanted, **CLOSE)
    probe.steer(0, 1, positions=[99])
    with pytest.warns(UserWarning, match=r"no position \[99\]"):
        probe.run(TEXT)
    with pytest.raises(ConfigError, match="whole numbers"):
        probe.steer(0, 1, positions="last")


def test_positions_count_on_through_generation(probe):
    ids = probe.token_ids(TEXT)
    probe.steer(3, 20, positions=[2, ids.shape[1] + 1])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    made = probe.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **options)
    torch.testing.assert_close(torch.stack(made.logits, 1), probe.run(made.sequences)[:, -5:-1], **CLOSE)


def test_a_later_sae_sees_an_earlier_ones_edit(built, probe):
    earlier = load_sae(built.store / "saes/input").attach(probe.model)
    before = probe.codes(TEXT)
    earlier.steer(5, 30, positions=[-1])
    after = probe.codes(TEXT)
    torch.testing.assert_close(after[:, :-1], before[:, :-1])
    assert not torch.allclose(after[:, -1], before[:, -1], atol=0.1)
    assert torch.equal(earlier.run(TEXT), probe.run(TEXT))


@pytest.mark.parametrize("name", ["output", "input", "diff"])
def test_attributions_are_the_slopes_and_the_effects_of_real_ablations(built, gpt2, name):
    probe = load_sae(built.store / "saes" / name).attach(AutoModelForCausalLM.from_pretrained(gpt2))

    def fall(position, feature, share):
        probe.scale(feature, 1 - share, positions=position)
        logits = probe.run(TEXT)[0, -1]
        probe.reset()
        return float(clean[7] - clean[9] - (logits[7] - logits[9]))

    clean, linear = probe.run(TEXT)[0, -1], probe.attribute(TEXT, 7, versus=9, exact=0)
    exact = probe.attribute(TEXT, 7, versus=9, exact=1000)
    assert torch.equal(linear != 0, probe.codes(TEXT)[0] != 0)
    for position, feature in linear.nonzero().tolist():
        slope = (fall(position, feature, 0.02) - fall(position, feature, -0.02)) / 0.04
        assert float(linear[position, feature]) == pytest.approx(slope, abs=2e-3)
        assert float(exact[position, feature]) == pytest.approx(fall(position, feature, 1), abs=1e-4)
    assert all(each.grad is None for each in probe.model.parameters())


def test_a_target_is_one_token(probe):
    token = probe.token_ids(TEXT)[0, -1]
    assert torch.equal(probe.attribute(TEXT, probe.tokenizer.decode(token)), probe.attribute(TEXT, token))
    with pytest.raises(ConfigError, match=r"is \d+ tokens: .*Give one token"):
        probe.attribute(TEXT, TEXT)
    with pytest.raises(ConfigError, match="takes one input"):
        probe.top([TEXT, TEXT])


def test_a_chat_is_an_input_of_an_sae_that_was_trained_on_text(probe):
    chat = [{"role": "user", "content": TEXT}]
    with pytest.raises(ConfigError, match="no chat template"):
        probe.codes(chat)
    probe.tokenizer.chat_template = TEMPLATE
    assert "".join(each.token for each in probe.top(chat)) == f"<|endoftext|>user: {TEXT}\n"
    assert probe.tokenizer.decode(probe.token_ids(chat)[0]).endswith("assistant:")
    assert torch.equal(probe.attribute(chat, 7), probe.attribute(probe.token_ids(chat), 7))
    assert torch.equal(probe.codes([chat, chat])[1], probe.codes(chat)[0])


def test_top_of_a_picture_lists_its_patches(built):
    probe = load_sae(built.store / "saes/vision").attach()
    assert [len(each.features) for each in probe.top(built.root / "images/red/image000.png", 2)] == [0] + [2] * 16
    with pytest.raises(ConfigError, match="needs a language model"):
        probe.attribute(built.root / "images/red/image000.png", 1)


def tags(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.add(tag)
    parser.feed(html)
    return found


def test_top_and_features_show_their_labels_as_text(text_bench):
    text_bench.build("labels")
    codes = load_sae(text_bench.store / "saes/s").attach().codes(TEXT)[0]
    number, label = int(codes[2].argmax()), "<script>odd\x1b[2J"
    (text_bench.root / "s.labels.yaml").write_text(f'{number}: "<script>odd\\e[2J"\n')
    text_bench.build("labels")
    probe, features = load_sae(text_bench.store / "saes/s").attach(), open_features(text_bench.store / "features/s")
    top = probe.top(TEXT, k=3)
    assert "".join(each.token for each in top) == f"<|endoftext|>{TEXT}"
    assert [each.activation for each in top[2].features] == codes[2].topk(3).values.tolist()
    assert (top[2].features[0].number, top[2].features[0].label) == (number, label)
    for shown in (top, features[number], features.search("odd"), features[[number, 0]], features[number:][:2]):
        assert f"#{number}" in str(shown)
        assert "<script>odd\\x1b[2J" in str(shown)
        assert "&lt;script&gt;odd" in shown._repr_html_()
        assert tags(shown._repr_html_()) <= {"div", "table", "tr", "td", "th", "b", "br", "bdi", "span", "code"}
    assert "and 44 more" in features._repr_html_()
    probe.ablate(features.search("odd")[0])
    text_bench.settings["saes"]["s"]["seed"] = 1
    text_bench.build("saes")
    assert load_sae(text_bench.store / "saes/s").attach().top(TEXT)[2].features[0].label is None
