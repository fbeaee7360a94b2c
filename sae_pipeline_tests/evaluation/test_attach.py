import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.activations.references import signals, stored
from testbed import tiny

TEXT = "kalo mine suta rivo pedu"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def model(gpt2):
    return AutoModelForCausalLM.from_pretrained(gpt2).requires_grad_(False)


@pytest.fixture
def sae(built):
    return load_sae(built.store / "saes/output").requires_grad_(False)


def hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("signal", ["output", "input", "diff"])
def test_codes_of_new_text_are_those_of_the_site(built, model, signal):
    sae = load_sae(built.store / "saes" / signal)
    with sae.attach() as attached:
        attached.ablate(range(64))
        codes, ids = attached.codes([TEXT, f"{TEXT} {TEXT}"])[0], attached.token_ids(TEXT)
    x = signals(model.transformer.h[1], lambda: model(ids))[signal][0]
    torch.testing.assert_close(codes[1 : len(x)], sae.encode(x[1:]), **CLOSE)
    assert not codes[0].any()
    assert not codes[len(x) :].any()


def test_nothing_is_left_on_the_users_model(sae, model):
    def attributes():
        return [sorted(vars(each)) for each in (*model.modules(), *model.parameters())]

    before = attributes()
    with sae.attach(model) as attached:
        attached.steer(1, 2.0)
        attached.top(TEXT)
        assert attributes() == before
    assert attributes() == before


def test_codes_of_a_picture_are_those_of_its_stored_rows(built):
    sae, dataset = load_sae(built.store / "saes/vision"), open_dataset(built.store / "datasets/images")
    path = built.root / "images" / dataset.origin(0).path
    with sae.attach() as attached, Image.open(path) as picture:
        codes = attached.codes([path, picture, np.array(picture), dataset[0][32]])
    wanted = sae.encode(stored(built, "vit/output")[:16])
    torch.testing.assert_close(codes[:, 1:], wanted.expand(4, -1, -1), atol=1e-2, rtol=1e-2)  # stored as float16


@pytest.mark.parametrize("edit", ["none", "splice", "scale", "clamp", "ablate"])
def test_edits_keep_the_error_term_and_splicing_drops_it(sae, model, edit):
    def after_the_site():
        return signals(model.transformer.h[2], lambda: model(ids))["input"][0]

    with sae.attach(model) as attached:
        ids = attached.token_ids(TEXT)
        x = after_the_site()
        codes = sae.encode(x)
        feature = int(codes[1:].sum(0).argmax())
        value, direction = codes[:, feature, None], sae.W_dec[feature]
        arguments, wanted = {
            "none": ((), x),
            "splice": ((), sae(x)),
            "scale": ((feature, 3), x + 2 * value * direction),
            "clamp": (([feature], 5), x + (5 - value) * direction),
            "ablate": ((feature,), x - value * direction),
        }[edit]
        getattr(attached, edit, attached.reset)(*arguments)
        torch.testing.assert_close(after_the_site(), torch.cat([x[:1], wanted[1:]]), **CLOSE)
    assert torch.equal(after_the_site(), x)


def test_generation_is_steered_alike_with_a_cache_without_one_and_padded(sae, model):
    def generate(ids, mask, **options):
        options |= {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **options).logits)

    with sae.attach(model) as attached:
        ids = attached.token_ids(TEXT)
        mask = torch.ones_like(ids)
        plain = generate(ids, mask)
        attached.clamp(3, 20)
        steered = generate(ids, mask)
        torch.testing.assert_close(steered, generate(ids, mask, use_cache=False), **CLOSE)
        torch.testing.assert_close(
            steered, generate(*(torch.nn.functional.pad(x, (3, 0)) for x in (ids, mask))), **CLOSE
        )
        torch.testing.assert_close(steered, generate(None, mask, inputs_embeds=model.transformer.wte(ids)), **CLOSE)
        torch.testing.assert_close(steered[0], attached.run(TEXT)[:, -1], **CLOSE)
        with pytest.raises(ConfigError, match=r"A text has \d+ tokens, and .* takes 64"):
            attached.run(TEXT * 20)
    assert not torch.allclose(steered, plain, atol=0.1)


def test_token_ids_in_any_usual_form_give_the_codes_of_their_text(sae):
    with sae.attach() as attached:
        tokenizer, ids, wanted = attached.tokenizer, attached.token_ids(TEXT), attached.codes(TEXT)
        framed = tokenizer.bos_token + TEXT
        for form in (ids, ids[0], [ids[0]], ids.tolist(), ids[0].tolist(), ids.numpy(), tokenizer(framed)):
            assert torch.equal(attached.codes(form), wanted)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        padded = tokenizer([framed, f"{framed} {TEXT}"], padding=True, return_tensors="pt")
        assert torch.equal(attached.codes(padded), attached.codes([TEXT, f"{TEXT} {TEXT}"]))
        for wrong in (ids.float(), ids + 10_000, {"text": TEXT}, None, [None]):
            with pytest.raises(ConfigError, match="Give"):
                attached.codes(wrong)


def test_features_and_values_in_any_usual_form(sae):
    with sae.attach() as attached:
        attached.clamp(1, 5)
        attached.clamp(2, 7.0)
        wanted = attached.run(TEXT)
        for features, values in (([1, 2], [5, 7.0]), ({1, 2}, np.array([5.0, 7])), (torch.tensor([2, 1]), (7, 5))):
            attached.reset()
            attached.clamp(features, values)
            assert torch.equal(attached.run(TEXT), wanted)
        with pytest.raises(ConfigError, match="2 features and 3 values"):
            attached.scale([1, 2], [1, 2, 3])
        with pytest.raises(ConfigError, match="one string"):
            attached.token_ids([TEXT])
    with pytest.raises(ConfigError, match=r"loaded nn\.Module, not str"), sae.attach("gpt2"):
        pass


def test_hidden_states_show_the_edit_though_the_model_recorded_some_before(sae, model):
    ids = torch.arange(9)[None]
    model(ids, output_hidden_states=True)
    with sae.attach(model) as attached:
        attached.clamp(3, 20)
        edited = signals(model.transformer.h[2], lambda: model(ids))["input"]
        assert torch.equal(model(ids, output_hidden_states=True).hidden_states[2], edited)


def test_a_given_model_is_the_only_one_loaded_and_loses_its_hooks(sae, gpt2, monkeypatch):
    model, loaded, load = AutoModel.from_pretrained(gpt2, dtype=torch.bfloat16), [], Pretrained.load
    monkeypatch.setattr(Pretrained, "load", lambda *args, **options: loaded.append(args[1]) or load(*args, **options))
    before = hooks(model)

    def fail_inside():
        with sae.attach(model) as attached:
            attached.splice()
            assert attached.codes(TEXT).shape[-1] == 64
            assert (attached.run(TEXT).dtype, model.dtype) == (torch.float32, torch.bfloat16)
            attached.ablate(64)

    with pytest.raises(ConfigError, match="numbered from 0 to 63"):
        fail_inside()
    assert hooks(model) == before
    assert [loader.__name__ for loader in loaded] == ["AutoTokenizer"]


def test_a_model_that_has_moved_can_be_passed_in(sae, model, gpt2):
    source = sae.metadata["sources"]["lm/output"]
    source["model"] = source["text"]["tokenizer"] = "moved"
    with pytest.raises(ConfigError, match=r"moved, which is gone.*pass the model"), sae.attach():
        pass
    with sae.attach(model) as attached:
        assert attached.codes(TEXT).any()
    model.name_or_path = ""
    with sae.attach(model) as attached:
        with pytest.raises(ConfigError, match=r"set `attached\.tokenizer`"):
            attached.codes(TEXT)
        attached.tokenizer = AutoTokenizer.from_pretrained(gpt2)
        assert attached.codes(TEXT).any()


def test_a_folder_is_accepted_as_a_copy_and_refused_once_changed(sae, gpt2, tmp_path):
    source, copy = sae.metadata["sources"]["lm/output"], shutil.copytree(gpt2, tmp_path / "copy")
    source["model"] = source["text"]["tokenizer"] = str(copy)
    with sae.attach() as attached:
        tiny.save_tokenizer(copy, vocabulary=300)
        with pytest.raises(ConfigError, match=r"vocabulary of .*copy, which has changed"):
            attached.codes(TEXT)
    tiny.save_gpt2(copy, seed=1)
    with pytest.raises(ConfigError, match=r"copy, which has changed.*pass the model"), sae.attach():
        pass


def test_a_mixture_needs_its_source_named(built):
    sae = load_sae(built.store / "saes/mixed")
    with pytest.raises(ConfigError, match="lm/output, vit/output"), sae.attach():
        pass
    with sae.attach(source="vit/output") as attached:
        assert attached.codes(built.root / "images/red/image000.png").shape == (1, 17, 64)


def test_the_steering_example_changes_the_text(built, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples/steer_gpt2.py")
    options = ["--concept", "rivo", "--prompt", "mine", "--tokens", "12"]
    monkeypatch.setattr(sys, "argv", [script, str(built.store / "saes/output"), *options])
    runpy.run_path(script, run_name="__main__")
    plain, *_, steered = capsys.readouterr().out.splitlines()
    assert plain.removeprefix("Plain:").strip() != steered.removeprefix("Steered:").strip()
