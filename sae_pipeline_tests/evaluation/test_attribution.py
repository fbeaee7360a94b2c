"""`attribute` as a table, and for models that predict a class or a masked token."""

import io

import pytest
import torch
import transformers
from PIL import Image

from sae_pipeline import load_sae
from sae_pipeline.errors import ConfigError
from testbed import tiny

TEXT = "kalo mine suta rivo"
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
CLASSES = {"id2label": {0: "NEGATIVE", 1: "POSITIVE", 2: "other"}}


def test_it_prints_a_ranked_labelled_table_and_stays_a_tensor(text_bench):
    text_bench.build("labels")
    probe = load_sae(text_bench.store / "saes/s").attach()
    effects = probe.attribute(TEXT)
    probabilities = probe.run(TEXT)[0, -1].softmax(0)
    assert torch.equal(effects, probe.attribute(TEXT, int(probabilities.argmax())))
    assert effects.question.probability == pytest.approx(float(probabilities.max()))
    position, number = divmod(int(effects.abs().argmax()), 64)
    first_row = str(effects).splitlines()[3]
    assert first_row.startswith(f"{effects[position, number]:+.3f}")
    assert f"#{number} " in first_row
    assert probe.features[number].label in first_row
    sizes = [abs(each.effect) for each in effects.ranked]
    assert sizes == sorted(sizes, reverse=True)
    assert type(effects[0]) is type(effects.sum(0)) is torch.Tensor
    torch.save(effects, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), effects)


def on_bert(bench, embedder, model_class, layer=0, **policy):
    """The probe, and the saved model with its head."""
    folder = bench.root / "bert"
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = model_class(transformers.BertConfig(vocab_size=len(tokenizer), intermediate_size=32, **SHAPE, **CLASSES))
    model.save_pretrained(folder)
    bench.settings["datasets"]["text"]["tokenizer"] = folder
    bench.settings["activations"]["lm"] |= {"model": folder, "sites": {"resid": f"encoder.layer.{layer}"}, **policy}
    bench.settings["saes"]["s"] |= {"rows": 1024, "batch_size": 32}
    bench.build("saes")
    return load_sae(bench.store / "saes/s").attach(), model.eval()


@torch.no_grad()
def check_against_ablations(effects, sae, model, score, *, is_pooled=False):
    """`score` runs the whole model itself."""
    clean = score()
    assert len(effects.ranked) >= 4
    for each in effects.ranked[:6]:
        with sae.attach(model) as own:
            own.ablate(each.number, None if is_pooled else each.position)
            assert each.effect == pytest.approx(float(clean - score()), abs=1e-4)


@pytest.mark.parametrize("policy", [{}, {"positions": "pooled"}, {"positions": "class"}])
def test_a_classifiers_class(text_bench, embedder, policy):
    probe, model = on_bert(text_bench, embedder, transformers.BertForSequenceClassification, **policy)
    hidden_states = probe.run(TEXT)
    effects = probe.attribute(TEXT, "positive", versus="NEGATIVE")
    gap = torch.tensor([-1.0, 1.0, 0.0])
    is_pooled = policy.get("positions") == "pooled"
    check_against_ablations(
        effects, probe.sae, model, lambda: model(probe.token_ids(TEXT)).logits[0] @ gap, is_pooled=is_pooled
    )
    assert "'POSITIVE'" in str(effects)
    torch.testing.assert_close(probe.sae.attach(model).attribute(TEXT, 1, versus=0), effects)
    assert torch.equal(probe.run(TEXT), hidden_states)
    with pytest.raises(ConfigError, match=r"no class 'positiv'.*"):
        probe.attribute(TEXT, "positiv")


def test_a_masked_token(text_bench, embedder):
    probe, model = on_bert(text_bench, embedder, transformers.BertForMaskedLM)
    ids, token = probe.token_ids("kalo [MASK] suta rivo"), probe.tokenizer.convert_tokens_to_ids("mine")
    effects = probe.attribute("kalo [MASK] suta rivo", "mine")
    check_against_ablations(effects, probe.sae, model, lambda: model(ids).logits[0, 2, token])
    with pytest.raises(ConfigError, match=r"Write \[MASK\] once"):
        probe.attribute(TEXT, "mine")


def test_a_prediction_from_a_position_that_the_sae_does_not_read_is_said_to_be_so(text_bench, embedder):
    probe, _ = on_bert(text_bench, embedder, transformers.BertForMaskedLM, layer=1)
    with pytest.warns(UserWarning, match="mostly on positions that the SAE was not trained on"):
        assert not probe.attribute("kalo [MASK] suta").any()


def test_a_decoder_with_a_classifiers_head_or_with_none(built, gpt2):
    sae = load_sae(built.store / "saes/output")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(gpt2).eval()
    with sae.attach(model) as probe:
        effects, ids = probe.attribute(TEXT, 1), probe.token_ids(TEXT)
    check_against_ablations(effects, sae, model, lambda: model(ids).logits[0, 1])
    with pytest.raises(ConfigError, match="no language-model head"):
        sae.attach(transformers.AutoModel.from_pretrained(gpt2)).attribute(TEXT)


@pytest.mark.filterwarnings("ignore:At this site")
def test_a_pictures_class(image_bench):
    folder = tiny.save_dino(image_bench.root / "classifier")
    config = transformers.Dinov2Config(image_size=32, patch_size=8, **SHAPE, **CLASSES)
    model = transformers.Dinov2ForImageClassification(config).eval()
    model.save_pretrained(folder)
    image_bench.settings["activations"]["vit"] |= {"model": folder, "sites": {"late": "encoder.layer.0"}}
    image_bench.build("saes")
    probe = load_sae(image_bench.store / "saes/s").attach()
    picture = Image.open(image_bench.root / "images/red/image000.png")
    with probe.sae.attach(model) as runner:
        check_against_ablations(probe.attribute(picture, "other"), probe.sae, model, lambda: runner.run(picture)[0, 2])
