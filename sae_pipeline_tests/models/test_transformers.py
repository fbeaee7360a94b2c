import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.activations.references import assert_rows_equal, grid_rows, origins, signals, stored
from sae_pipeline_tests.models import zoo
from testbed import tiny


def test_a_cnn_gives_a_row_of_channels_per_position(bench, study, reported):
    model = zoo.save_resnet(bench.root / "cnn")
    settings = study("images", "cnn", {"a": "encoder.stages.1", "pooled": "resnet.pooler"})
    assert reported()["output_change"] > 0
    positions = assert_rows_equal(
        bench, "m/a", "data", lambda image: grid_rows(model(zoo.normalized(image[32])).last_hidden_state)
    )
    assert positions[0] == list(range(16))
    assert_rows_equal(
        bench, "m/pooled", "data", lambda image: model(zoo.normalized(image[32])).pooler_output[..., 0, 0]
    )
    settings["positions"] = "class"
    with pytest.raises(ConfigError, match=r"sites\.a has no class token"):
        bench.build()


def test_an_encoder_sees_no_padding_and_its_frame_gives_no_rows(bench, study, reported):
    model = zoo.save_bert(bench.root / "bert")
    study("text", "bert", {"a": "bert.encoder.layer.1"})
    metrics = reported()
    assert metrics["output_change"] > 0
    assert metrics["absent"]["ce_recovered"] == "the model does not predict tokens"
    windows = open_dataset(bench.store / "datasets/data")
    positions = assert_rows_equal(bench, "m/a", "data", lambda ids: model(ids[None]).last_hidden_state[0])
    assert positions == {item: list(range(1, len(windows[item]) - 1)) for item in range(len(windows))}


def test_an_encoders_class_token_is_its_one_row(bench, study, reported):
    model = zoo.save_bert(bench.root / "bert")
    study("text", "bert", {"a": "bert.encoder.layer.1"}, positions="class")
    reported()
    positions = assert_rows_equal(bench, "m/a", "data", lambda ids: model(ids[None]).last_hidden_state[0])
    assert all(each == [0] for each in positions.values())


@pytest.mark.parametrize(
    ("family", "site"), [("llama", "model.layers.0.self_attn"), ("opt", "model.decoder.layers.0.fc2")]
)
def test_modules_that_take_keywords_or_flatten_the_batch(bench, study, reported, family, site):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8, "ffn_dim": 8}
    config = AutoConfig.for_model(family, vocab_size=len(tiny.save_tokenizer(bench.root / "lm")), **shape)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(bench.root / "lm")
    study("text", "lm", {"a": {"module": site, "signal": "input"}})
    assert reported()["ce_clean"] > 0
    seen = []
    model.get_submodule(site).register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(args[0] if args else kwargs["hidden_states"][0]), with_kwargs=True
    )
    assert_rows_equal(bench, "m/a", "data", lambda ids: (model(ids[None]), seen[-1])[1])

    with load_sae(bench.store / "saes/s").attach(model) as attached:
        attached.clamp(0, 100)
        ids, options = attached.token_ids("kalo mine"), {"output_logits": True, "return_dict_in_generate": True}
        cached, whole = (model.generate(ids, max_new_tokens=3, use_cache=on, **options).logits for on in (True, False))
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=1e-4)


def test_the_text_tower_of_clip(bench, study, reported):
    model = zoo.save_clip(bench.root / "clip")
    study("text", "clip", {"joint": "text_projection", "last": "text_model.final_layer_norm"}, positions="class")
    assert reported()["output_change"] > 0
    assert_rows_equal(bench, "m/joint", "data", lambda ids: model.get_text_features(ids[None]).pooler_output)
    assert_rows_equal(bench, "m/last", "data", lambda ids: model.text_model(ids[None]).pooler_output.expand(16, -1))
    with load_sae(bench.store / "saes/s").attach() as attached:
        wanted = model.get_text_features(attached.token_ids("kalo")).pooler_output
        torch.testing.assert_close(attached.codes(["kalo", "mine suta rivo"])[0], attached.sae.encode(wanted))


def test_the_image_tower_of_clip(bench, study, reported):
    model = zoo.save_clip(bench.root / "clip")
    settings = study("images", "clip", {"joint": "visual_projection", "a": "vision_model.encoder.layers.1"})
    assert reported()["output_change"] > 0
    assert_rows_equal(
        bench, "m/joint", "data", lambda image: model.get_image_features(zoo.normalized(image[32])).pooler_output
    )
    assert_rows_equal(
        bench, "m/a", "data", lambda image: model.vision_model(zoo.normalized(image[32])).last_hidden_state[0]
    )
    settings["sites"]["a"] = "text_model.encoder.layers.1"
    with pytest.raises(ConfigError, match="the forward pass on images does not call text_model"):
        bench.build()


def test_a_masked_autoencoder_sees_every_patch_in_order(bench, study):
    embeddings = zoo.save_mae(bench.root / "mae").embeddings
    study("images", "mae", {"a": "embeddings"})
    bench.build("memmaps")

    def expected(image):
        patches = embeddings.patch_embeddings(zoo.normalized(image[32]))[0]
        return torch.cat([embeddings.cls_token[0], patches]) + embeddings.position_embeddings[0]

    assert assert_rows_equal(bench, "m/a", "data", expected)[0] == list(range(1, 17))


def test_checkpoints_that_hold_part_of_a_model(bench, study):
    tower, encoder = zoo.save_clip_image_tower(bench.root / "tower"), zoo.save_t5_encoder(bench.root / "t5")
    study("images", "tower", {"a": "visual_projection"})
    bench.build("evals")
    assert_rows_equal(bench, "m/a", "data", lambda image: tower(zoo.normalized(image[32])).image_embeds)
    study("text", "t5", {"a": "encoder.final_layer_norm"})
    bench.build("evals")
    assert_rows_equal(bench, "m/a", "data", lambda ids: encoder(ids[None]).last_hidden_state[0])


@pytest.mark.parametrize("positions", ["class", "pooled"])
@pytest.mark.parametrize("kind", ["text", "images"])
def test_one_row_per_item(bench, study, reported, gpt2, dino, kind, positions):
    folder, site, place = (gpt2, "ln_f", -1) if kind == "text" else (dino, "layernorm", 0)
    model = AutoModel.from_pretrained(folder)
    study(kind, folder, {"a": site}, positions=positions)
    assert reported()["ce_spliced" if kind == "text" else "output_change"] > 0

    def expected(item):
        hidden = model(item[None] if kind == "text" else zoo.normalized(item[32])).last_hidden_state[0]
        return (hidden[1:].mean(0) if positions == "pooled" else hidden[place]).expand(17, -1)

    assert {len(each) for each in assert_rows_equal(bench, "m/a", "data", expected).values()} == {1}


def test_sampled_positions_follow_the_seed(bench, study, reported, dino):
    model = AutoModel.from_pretrained(dino)
    settings = study("images", dino, {"a": "layernorm", "b": "encoder.layer.0"}, sample_positions=5)
    reported()
    first = assert_rows_equal(bench, "m/a", "data", lambda image: model(zoo.normalized(image[32])).last_hidden_state[0])
    assert all(len(set(each) - {0}) == 5 for each in first.values())
    assert len({tuple(each) for each in first.values()}) > 1
    before = origins(stored(bench, "m/a"))
    assert before == origins(stored(bench, "m/b"))
    settings["seed"] = 1
    bench.build("memmaps")
    assert origins(stored(bench, "m/a")) != before


def test_device_map_with_layers_on_the_disk(bench, study, reported, gpt2):
    parts = ["transformer.wte", "transformer.wpe", "transformer.drop", "transformer.h.0", "transformer.ln_f", "lm_head"]
    placement = dict.fromkeys(parts, "cpu") | {"transformer.h.1": "disk", "transformer.h.2": "disk"}
    study("text", gpt2, {"a": {"module": "transformer.h.1", "signal": "diff"}}, device_map=placement)
    assert reported()["kl"] > 0
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    assert_rows_equal(
        bench, "m/a", "data", lambda ids: signals(model.transformer.h[1], lambda: model(ids[None]))["diff"][0]
    )


def test_a_model_without_its_normalization_must_be_given_one(bench, study):
    model = zoo.save_resnet(bench.root / "cnn")
    (bench.root / "cnn/preprocessor_config.json").unlink()
    settings = study("images", "cnn", {"a": "encoder.stages.1"})
    with pytest.raises(ConfigError, match="set `image_mean` and `image_std`"):
        bench.build("memmaps")
    settings |= {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    bench.build("memmaps")
    assert_rows_equal(bench, "m/a", "data", lambda image: grid_rows(model(image[32][None] / 255).last_hidden_state))
