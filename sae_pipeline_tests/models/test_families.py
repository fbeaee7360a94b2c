"""Today's families, each tiny, against a plain hook."""

import json
import os
import shutil

import pytest
import torch
import transformers

from sae_pipeline import load_sae
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.unembedding import unembedding
from sae_pipeline_tests.activations.references import assert_rows_equal, grid_rows, origins, signals, stored
from sae_pipeline_tests.models import zoo
from sae_pipeline_tests.models.test_listing import widths
from testbed import tiny


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_5", "llava"])
def test_multimodal_language_models(bench, study, reported, family):
    model = zoo.save_language_model(bench.root / "lm", family)
    names = ["model.language_model.layers.1", "language_model.layers.1", "model.layers.1"]
    study("text", "lm", dict(zip("abc", names, strict=True)))
    assert reported()["ce_clean"] > 0
    layer = model.get_submodule(names[0])
    for site in "abc":
        assert_rows_equal(bench, f"m/{site}", "data", lambda ids: signals(layer, lambda: model(ids[None]))["output"][0])
    assert "promotes" in next((bench.store / "reports/s").rglob("features-0*")).read_text()
    assert widths(bench.root / "lm")["model.language_model.layers.*"] == 32
    assert_promotes_as_the_model_does(bench.root / "lm", model, model.get_decoder().norm)
    with load_sae(bench.store / "saes/s").attach(model) as attached:
        assert attached.codes([0, 5, 6])[0].any(1).tolist() == [False, True, True]


def assert_promotes_as_the_model_does(folder, model, norm):
    directions, head = 1000 * torch.randn(5, 32), model.get_output_embeddings()
    logits = head(norm(directions) - norm(-directions))
    ours = directions @ unembedding(Pretrained(str(folder), None, ""), 32, len(head.weight)).T
    assert torch.cosine_similarity(ours, logits - logits.mean(1, keepdim=True)).min() > 0.9999


def test_a_layer_norm_is_folded_in_and_no_layer_is_loaded(tmp_path, gpt2, monkeypatch):
    model, loaded, load = transformers.AutoModelForCausalLM.from_pretrained(gpt2), [], Pretrained.load
    for parameter in model.transformer.ln_f.parameters():
        parameter.data.uniform_(0.2, 2)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(
        Pretrained, "load", lambda *args, **options: loaded.append(load(*args, **options)) or loaded[-1]
    )
    assert_promotes_as_the_model_does(tmp_path, model, model.transformer.ln_f)
    assert {name.split(".")[1] for name, _ in loaded[-1].named_parameters()} == {"wte", "wpe", "ln_f"}


def test_attach_loads_a_model_in_float32_or_the_type_that_is_asked_for(bench, study):
    folder = tiny.save_gpt2(bench.root / "lm")
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    study("text", "lm", {"a": "transformer.h.1"})
    bench.build("saes")
    for asked, given in ((None, torch.float32), (torch.bfloat16, torch.bfloat16)):
        with load_sae(bench.store / "saes/s").attach(dtype=asked) as attached:
            attached.splice()
            assert (attached.model.dtype, attached.run("kalo").dtype) == (given, torch.float32)


def test_siglip(bench, study, reported):
    model = zoo.save_siglip(bench.root / "siglip")
    study("images", "siglip", {"a": "vision_model.post_layernorm"}, {"resolutions": [28, 30]})
    bench.build("memmaps")
    positions = assert_rows_equal(
        bench, "m/a", "data", lambda image: model.vision_model(zoo.normalized(image[30]))[0][0]
    )
    assert positions[0] == list(range(16))
    shutil.rmtree(bench.root / "data")
    study("text", "siglip", {"a": "text_model.head"})
    assert reported()["output_change"] > 0
    padded = lambda ids: torch.nn.functional.pad(ids, (0, 32 - len(ids)))[None]  # noqa: E731
    assert_rows_equal(bench, "m/a", "data", lambda ids: model.get_text_features(padded(ids)).pooler_output)


@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_joint_blocks_give_the_image_and_the_schedulers_timesteps(bench, study, family, monkeypatch):
    pipeline, seen = zoo.save_joint_transformer(bench.root / "pipe", family), {}
    (bench.root / "data").write_text("kalo mine")
    block = "transformer.transformer_blocks.0"
    sites = {"image": block, "text": {"module": block, "stream": "text"}, "attention": f"{block}.attn"}
    sites["change"] = {"module": block, "signal": "diff"}
    study("prompts", "pipe", sites, {"val_fraction": 0}, inference_steps=3, steps=[1], guidance_scale=1)
    call, options = type(pipeline).__call__, {"height": 16, "width": 16, "max_sequence_length": 16}

    def small(self, prompt, **given):
        seen["again"] = given | {"generator": [each.clone_state() for each in given["generator"]], "prompt": prompt}
        return call(self, prompt, **given | options)

    monkeypatch.setattr(type(pipeline), "__call__", small)
    bench.build("memmaps")
    calls, module = {"block": [], "attention": []}, pipeline.transformer.transformer_blocks[0]
    module.register_forward_hook(lambda _, args, kwargs, out: calls["block"].append((kwargs, out)), with_kwargs=True)
    module.attn.register_forward_hook(lambda _, args, out: calls["attention"].append(out))
    pipeline(**seen["again"])
    given, (text, image) = calls["block"][1]
    expected = {
        "image": image,
        "text": text,
        "attention": calls["attention"][1][0],
        "change": image - given["hidden_states"],
    }
    for name, rows in expected.items():
        torch.testing.assert_close(stored(bench, f"m/{name}")[:], rows[0], atol=1e-4, rtol=1e-4)
    assert {place.timestep for place in origins(stored(bench, "m/image"))} == {
        round(float(pipeline.scheduler.timesteps[1]))
    }
    bench.build()
    assert widths(bench.root / "pipe")["transformer.transformer_blocks.*"] == 16


def save_timm(folder):
    import timm

    model = timm.create_model("test_vit", img_size=32, patch_size=8, reg_tokens=2).eval()
    folder.mkdir(exist_ok=True)
    model.pretrained_cfg |= {
        "input_size": (3, 32, 32),
        "mean": zoo.MEAN.flatten().tolist(),
        "std": zoo.STD.flatten().tolist(),
    }
    timm.models._hub.save_for_hf(
        model, folder, model_args={"img_size": 32, "patch_size": 8, "reg_tokens": 2}, safe_serialization=True
    )
    config = json.loads((folder / "config.json").read_text())
    config["model_args"].pop("num_classes", None)
    (folder / "config.json").write_text(json.dumps(config))
    return model


def test_timm(bench, study, reported, monkeypatch):
    model = save_timm(bench.root / "vit")
    study("images", "vit", {"a": "blocks.1"}, {"resolutions": [16, 32]})
    assert reported()["output_change"] > 0
    run = lambda image: signals(model.blocks[1], lambda: model(zoo.normalized(image[32])))["output"][0]  # noqa: E731
    assert assert_rows_equal(bench, "m/a", "data", run)[0] == list(range(3, 19))
    monkeypatch.setattr(transformers.utils, "is_timm_available", lambda: False)
    with pytest.raises(ConfigError, match=r"is a timm model\. Install `sae-pipeline\[timm\]`"):
        widths(bench.root / "vit")


@pytest.mark.slow
def test_timm_by_its_hub_name(bench, study, reported):
    import timm

    study("images", "timm/resnet18.a1_in1k", {"a": "layer3"}, {"resolutions": [64, 224]}, precision="float32")
    assert reported()["output_change"] > 0
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def expected(image):
        return grid_rows(signals(model.layer3, lambda: model((image[224][None] / 255 - mean) / std))["output"])

    assert_rows_equal(bench, "m/a", "data", expected, "val", 1e-3)


def test_a_dropped_request_pins_no_resolution(bench, study, hub, dino):
    shutil.copytree(dino, folder := hub.folder / hub.commit, dirs_exist_ok=True)
    stated = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(stated | {"crop_size": 16}))
    study("images", "lab/dino", {"a": "layernorm"}, {"resolutions": [32, 16]})
    hub.failure = lambda method, path: 400 if "preprocessor" in path else None
    with pytest.raises(ConfigError, match=r"cannot get preprocessor_config\.json of lab/dino"):
        bench.build("shards")
    hub.failure = lambda method, path: None
    bench.build("shards")
    assert bench.manifest("shards/m")["details"]["sites"]["a"]["source"]["resolution"] == 16


def test_sites_asks_for_no_weights(hub, gpt2):
    shutil.copytree(gpt2, hub.folder / hub.commit, dirs_exist_ok=True)
    assert widths("lab/gpt2")["transformer.h.*"] == 32
    assert not [path for _, path in hub.requests if path.endswith((".safetensors", ".bin"))]


def test_loading_fetches_no_kernels_and_starts_no_conversion(bench, study, gpt2, monkeypatch):
    seen, load = [], transformers.AutoModelForCausalLM.from_pretrained

    def spy(*arguments, **options):
        seen.append((options["use_kernels"], os.environ.get("DISABLE_SAFETENSORS_CONVERSION")))
        return load(*arguments, **options)

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", spy)
    study("text", gpt2, {"a": "transformer.h.1"}, device_map="cpu")
    bench.build()
    assert set(seen) == {(False, "1")}
