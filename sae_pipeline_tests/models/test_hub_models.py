"""Real models on a few items each."""

import pytest
import torch
from transformers import AutoImageProcessor, AutoModel

from sae_pipeline import open_dataset
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline_tests.activations.references import assert_rows_equal, grid_rows, signals, stored
from testbed import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def few(bench, study):
    def set_up(kind, name, *arguments, **settings):
        if not Pretrained(name, None, "").read_json("config.json"):
            pytest.skip(f"the hub does not give {name}")
        study(kind, name, *arguments, precision="float32", **settings)
        bench.settings["saes"]["s"]["eval_items"] = 1
        if kind == "images":
            tiny.write_images(bench.root / "few", range(3))
            bench.settings["datasets"]["data"]["path"] = "few"

    return set_up


@pytest.mark.parametrize(
    ("name", "site", "positions"),
    [("microsoft/resnet-50", "encoder.stages.1", 784), ("google/vit-base-patch16-224", "embeddings", 196)],
)
def test_vision_models(bench, few, reported, name, site, positions):
    few("images", name, {"a": site}, {"resolutions": [64, 224]})
    assert reported()["output_change"] > 0
    model, processor = AutoModel.from_pretrained(name), AutoImageProcessor.from_pretrained(name)

    def expected(image):
        pixels = processor(image[224], do_resize=False, return_tensors="pt")
        signal = signals(model.get_submodule(site), lambda: model(**pixels))["output"]
        return grid_rows(signal) if signal.ndim == 4 else signal[0]

    assert len(assert_rows_equal(bench, "m/a", "data", expected, "val", 1e-3)[0]) == positions


def test_an_encoder(bench, few, reported):
    name = "distilbert/distilbert-base-uncased"
    few("text", name, {"a": "transformer.layer.5"}, max_rows=200)
    assert reported()["output_change"] > 0
    model = AutoModel.from_pretrained(name)
    assert_rows_equal(bench, "m/a", "data", lambda ids: model(ids[None]).last_hidden_state[0], "val", 1e-3)


def test_a_trained_denoiser_finds_the_noise_that_was_added(bench, few, reported):
    diffusers = pytest.importorskip("diffusers")
    name = "google/ddpm-cifar10-32"
    sites = {"mid": "mid_block", "noised": {"module": "conv_in", "signal": "input"}, "predicted": "conv_out"}
    few("images", name, sites, timesteps=[200])
    assert reported()["output_change"] > 0
    clean = open_dataset(bench.store / "datasets/data")[0][32].flatten(1).T / 127.5 - 1
    share = diffusers.DDPMScheduler.from_pretrained(name).alphas_cumprod[200]
    noise = (stored(bench, "m/noised")[:1024] - share.sqrt() * clean) / (1 - share).sqrt()
    assert torch.cosine_similarity(stored(bench, "m/predicted")[:1024].flatten(), noise.flatten(), 0) > 0.95
