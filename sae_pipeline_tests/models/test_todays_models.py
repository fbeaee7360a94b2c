"""Stored types, half precision, preprocessors and start tokens."""

import json

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import AddedToken
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_activations, open_dataset
from sae_pipeline.cli import app
from sae_pipeline.config.loading import load_project
from sae_pipeline.errors import ConfigError, DataError, DeviceMemoryError
from sae_pipeline.models import loading
from sae_pipeline.models.transformer import TextModel
from sae_pipeline_tests.activations.test_imported_shards import write_tar
from sae_pipeline_tests.models.zoo import QUICK_SAE
from testbed import tiny

OWN = """
from torch import nn

class Rows(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * {scale} * (1 + 1e5 * (ids == {rare})[..., None]) + {offset}

def build():
    return nn.Sequential(Rows(400, 8))
"""


def with_rows(bench, scale=1, offset=0, rare=-1, **settings):
    (bench.root / "own.py").write_text(OWN.format(scale=scale, offset=offset, rare=rare))
    bench.settings["activations"]["lm"] |= {"model": "own:build", "sites": {"resid": "0"}, **settings}
    bench.settings["saes"]["s"] = {"data": "lm/resid", **QUICK_SAE}
    return bench


def stored_type(bench, key="memmaps/lm/resid"):
    return bench.manifest(key)["details"]["dtype"]


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"), [(1, 0, "float16"), (1e5, 0, "bfloat16"), (1e-7, 0, "bfloat16"), (1, 4000, "float32")]
)
def test_the_stored_type_follows_from_the_rows(text_bench, scale, offset, dtype):
    sets = with_rows(text_bench, scale, offset).settings["activations"]
    sets["exact"] = sets["lm"] | {"dtype": "float32"}
    text_bench.build("memmaps")
    rows, exact = (open_activations(text_bench.store / f"memmaps/{name}/resid")[:].double() for name in sets)
    assert stored_type(text_bench) == dtype
    assert (rows - exact).square().sum() < 1e-4 * (exact - exact.mean(0)).square().sum()

    (text_bench.root / "run").mkdir()
    write_tar(
        text_bench.root / "run/a.tar", {f"{at}.npy": each.float().numpy() for at, each in enumerate(exact.chunk(9))}
    )
    text_bench.settings = {"activations": {"t": {"shards": "run", "sites": {"x": "a"}}}}
    text_bench.build("memmaps")
    assert stored_type(text_bench, "memmaps/t/x") == dtype


@pytest.mark.parametrize(
    "settings", [{}, {"keep_shards": False}, {"cache": False, "sample_rows": 64, "max_val_rows": 8}]
)
def test_a_huge_value_that_the_probe_missed_stops_nothing(text_bench, gpt2, caplog, settings):
    (rare,) = transformers.AutoTokenizer.from_pretrained(gpt2)("#")["input_ids"]
    (text_bench.root / "text/rare.txt").write_text(tiny.prose(99, 1000) + "#")
    text_bench.settings["datasets"]["text"]["val_fraction"] = 0
    with_rows(text_bench, rare=rare, **settings).settings["saes"]["s"] |= {"rows": None, "epochs": 1}
    with caplog.at_level("INFO", "sae_pipeline"):
        text_bench.build("saes")
    assert "passes the range of float16" in caplog.text
    assert stored_type(text_bench) == ("float16" if "cache" in settings else "bfloat16")
    assert text_bench.build("saes") == []
    if not settings:
        with pytest.raises(DataError, match="past the range of float16"):
            with_rows(text_bench, rare=rare, dtype="float16").build("memmaps")


def test_train_takes_both_types(text_bench, gpt2, monkeypatch):
    monkeypatch.setattr("sae_pipeline.cli.one_line.build_and_print", lambda *arguments, **keywords: None)
    for command, models in (("train", [gpt2]), ("diff", [gpt2, gpt2])):
        out = text_bench.root / command
        flags = ["--out", out, "--context", 16, "--dtype", "float32", "--precision", "bfloat16"]
        CliRunner().invoke(
            app, [command, *map(str, [*models, text_bench.root / "text", *flags])], catch_exceptions=False
        )
        sets = load_project(out).activations.values()
        assert [(each.dtype, each.precision) for each in sets] == [("float32", "bfloat16")] * len(models)


@pytest.fixture
def halved(text_bench):
    """A model that is saved in bfloat16, with logits near 1,500; and the same weights in float64."""
    folder = tiny.save_gpt2(text_bench.root / "model")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight = torch.nn.Parameter(model.transformer.wte.weight.clone())
        model.lm_head.weight[:, 0], model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 40, 0, 40
    model.to(torch.bfloat16).save_pretrained(folder)
    text_bench.settings["datasets"]["text"]["tokenizer"] = "model"
    text_bench.settings["activations"]["lm"] |= {"model": "model", "precision": "bfloat16"}
    text_bench.settings["saes"]["s"]["rows"] = 1024
    text_bench.build("saes")
    return model.double().eval()


@pytest.mark.parametrize("how", ["default", "no room for float32", "the user's own copy", "asked for"])
def test_effects_on_a_half_precision_model_are_exact(text_bench, halved, monkeypatch, how):
    sae = load_sae(text_bench.store / "saes/s")
    if how == "no room for float32":
        monkeypatch.setattr(loading, "device_memory", lambda device: 1000)
    own = transformers.AutoModelForCausalLM.from_pretrained(text_bench.root / "model") if "own" in how else None
    with sae.attach(own, dtype=torch.bfloat16 if how == "asked for" else None) as probe, torch.no_grad():
        assert probe.model.dtype == (torch.float32 if how == "default" else torch.bfloat16)
        ids = probe.token_ids("kalo mine suta rivo")
        effects, codes = probe.attribute(ids[0], 7, exact=10**4), probe.codes(ids[0])[0]

        def logits(change):
            with halved.transformer.h[1].register_forward_hook(lambda *hooked: hooked[2] + change):
                return halved(ids).logits[0]

        assert logits(0).mean() > 1400
        for position, feature in codes.nonzero().tolist():
            change = torch.zeros(ids.shape[1], sae.width, dtype=torch.float64)
            change[position] = -codes[position, feature] * sae.W_dec[feature]
            assert float(effects[position, feature]) == pytest.approx(
                float((logits(0) - logits(change))[-1, 7]), abs=2e-3
            )
        probe.steer(3, 5.0)
        expected = logits((torch.arange(ids.shape[1]) > 0)[:, None] * 5 * sae.W_dec[3]).log_softmax(-1)
        torch.testing.assert_close(probe.run(ids[0])[0].double().log_softmax(-1), expected, atol=2e-3, rtol=0)


def test_cross_entropy_of_a_half_precision_model_is_exact(text_bench, halved, monkeypatch):
    text_bench.settings["saes"]["s"]["eval_items"] = 1000
    losses = [
        torch.nn.functional.cross_entropy(halved(window[None]).logits[0, :-1], window[1:], reduction="none").detach()
        for window in open_dataset(text_bench.store / "datasets/text", "val")
    ]
    found = []
    for room in (10**12, 1000):
        monkeypatch.setattr(loading, "device_memory", lambda device, room=room: room)
        text_bench.settings["saes"]["s"]["eval_items"] += 1
        found.append(text_bench.materialize("evals/s").artifact.details["metrics"])
        assert found[-1]["ce_clean"] == pytest.approx(float(torch.cat(losses).mean()), abs=1e-3)
    assert found[0]["kl"] == pytest.approx(found[1]["kl"], abs=1e-3)


@pytest.mark.parametrize("how", ["known beforehand", "CUDA", "MPS"])
def test_a_model_that_fits_only_in_bfloat16(text_bench, monkeypatch, how):
    load, types = TextModel._load, []
    errors = {"CUDA": torch.OutOfMemoryError("CUDA out of memory"), "MPS": RuntimeError("MPS backend out of memory")}

    def small_device(model, loader):
        types.append(model.dtype)
        if model.dtype == torch.float32:
            raise errors[how]
        load(model, loader)

    monkeypatch.setattr(TextModel, "_load", small_device)
    if how == "known beforehand":
        monkeypatch.setattr(loading, "device_memory", lambda device: 200_000)
    text_bench.build("memmaps")
    assert text_bench.manifest("memmaps/lm/resid")["details"]["source"]["precision"] == "bfloat16"
    assert (torch.float32 in types) == (how in errors)
    if how in errors:
        text_bench.settings["activations"]["lm"]["precision"] = "float32"
        with pytest.raises(DeviceMemoryError, match="does not fit on cpu in float32"):
            text_bench.build("memmaps")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5},
        {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True},
        {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "include_top": True},
    ],
    ids=str,
)
def test_pixels_are_those_of_the_models_own_preprocessor(image_bench, settings):
    folder = tiny.save_dino(image_bench.root / "model")
    stated = folder / "preprocessor_config.json"
    stated.write_text(json.dumps(json.loads(stated.read_text()) | settings))
    rows = {"model": "model", "dtype": "float32", "sites": {"late": "embeddings.patch_embeddings"}}
    image_bench.settings["activations"]["vit"] |= rows
    image_bench.settings["saes"]["s"]["rows"] = 128
    image_bench.build("saes")
    stored = open_activations(image_bench.store / "memmaps/vit/late")
    picture = Image.fromarray(open_dataset(image_bench.store / "datasets/images")[0][32].permute(1, 2, 0).numpy())
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = processor(picture, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    expected = transformers.AutoModel.from_pretrained(folder).embeddings.patch_embeddings(pixels)[0].detach()
    torch.testing.assert_close(stored[:16], expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
    sae = load_sae(image_bench.store / "saes/s")
    assert ("pixel_map" in sae.metadata["sources"]["vit/late"]) == bool(settings)
    torch.testing.assert_close(sae.attach().codes(picture)[0], sae.encode(stored[:16]), rtol=1e-3, atol=1e-3)


def test_text_starts_with_the_models_own_token_where_the_tokenizer_has_no_bos(text_bench):
    tokenizer = tiny.save_chat_model(folder := text_bench.root / "qwen")
    tokenizer.bos_token, tokenizer.eos_token = None, AddedToken("<|done|>", special=True)
    tokenizer.save_pretrained(folder)
    text_bench.settings["datasets"]["text"]["tokenizer"] = text_bench.settings["activations"]["lm"]["model"] = "qwen"
    text_bench.settings["saes"]["s"]["rows"] = 256
    text_bench.build("saes")
    starts = {int(window[0]) for window in open_dataset(text_bench.store / "datasets/text")}
    starts.add(int(load_sae(text_bench.store / "saes/s").attach().token_ids("kalo")[0, 0]))
    assert tokenizer.convert_ids_to_tokens(list(starts)) == ["<|endoftext|>"]


@pytest.mark.parametrize("config", [transformers.WhisperConfig, transformers.Wav2Vec2Config])
def test_an_audio_model_is_named_as_unsupported(tmp_path, config):
    config().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="is an audio model, and audio is not supported"):
        CliRunner().invoke(app, ["sites", str(tmp_path)], catch_exceptions=False)
