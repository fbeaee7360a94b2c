import shutil

import pytest
import torch

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.activations.references import origins, stored
from sae_pipeline_tests.models import zoo

pytest.importorskip("diffusers")
INPUT = {"module": "unet.conv_in", "signal": "input"}


def grids(bench, site, timesteps, side):
    """The training rows as [items, timesteps, channels, side, side]."""
    rows = stored(bench, site)
    assert [place.timestep for place in origins(rows)[: len(timesteps) * side**2 : side**2]] == timesteps
    return rows[:].view(-1, len(timesteps), side, side, rows.width).movedim(-1, 2)


def assert_noised(noised, clean, scheduler, timesteps):
    for index, timestep in enumerate(timesteps):
        share = scheduler.alphas_cumprod[timestep]
        noise = (noised[:, index] - share.sqrt() * clean) / (1 - share).sqrt()
        assert abs(noise.mean()) < 0.1
        assert abs(noise.std() - 1) < 0.1


def images(bench, size):
    dataset = open_dataset(bench.store / "datasets/data")
    return torch.stack([dataset[item][size] for item in range(len(dataset))]) / 127.5 - 1


@torch.no_grad()
def assert_denoised(noised, predicted, unet, timesteps, **condition):
    for index, timestep in enumerate(timesteps):
        wanted = unet(noised[:, index], timestep, **condition).sample
        torch.testing.assert_close(predicted[:, index], wanted, atol=1e-4, rtol=1e-4)


def test_images_are_noised_to_each_timestep_with_seeded_noise(bench, study, reported):
    pipeline, timesteps = zoo.save_unet(bench.root / "ddpm"), [0, 60]
    sites = {"mid": "mid_block", "noised": INPUT, "out": "unet.conv_out"}
    settings = study("images", "ddpm", sites, {"resolutions": [16, 8]}, timesteps=timesteps)
    assert reported()["output_change"] > 0
    noised = grids(bench, "m/noised", timesteps, 8)
    assert_noised(noised, images(bench, 8), pipeline.scheduler, timesteps)
    assert_denoised(noised, grids(bench, "m/out", timesteps, 8), pipeline.unet, timesteps)

    with load_sae(bench.store / "saes/s").attach() as attached:
        picture = bench.root / "data/red/image000.png"
        assert attached.codes(picture).shape == (1, 2, 16, 32)
        clean = attached.run(picture)
        attached.clamp(0, 10)
        assert not torch.allclose(attached.run(picture), clean)

    shutil.rmtree(bench.store)
    settings |= {"batch_size": 1, "timesteps": [60]}
    bench.build("memmaps")
    torch.testing.assert_close(grids(bench, "m/noised", [60], 8), noised[:, 1:])
    settings["timesteps"] = [100]
    with pytest.raises(ConfigError, match="has timesteps 0 to 99"):
        bench.build("memmaps")


def test_a_latent_model_gets_images_through_its_vae(bench, study, reported):
    pipeline, timesteps = zoo.save_text_to_image(bench.root / "sd"), [0]
    sites = {"mid": {"module": "unet.mid_block.attentions.0", "signal": "diff"}, "noised": INPUT, "out": "conv_out"}
    study("images", "sd", sites, {"resolutions": [8, 16]}, timesteps=timesteps)
    assert reported()["output_change"] > 0
    noised = grids(bench, "m/noised", timesteps, 8)
    with torch.no_grad():
        latents = pipeline.vae.encode(images(bench, 16)).latent_dist.mean * pipeline.vae.config.scaling_factor
        empty, _ = pipeline.encode_prompt("", "cpu", len(noised), False)
    assert_noised(noised, latents, pipeline.scheduler, timesteps)
    assert_denoised(noised, grids(bench, "m/out", timesteps, 8), pipeline.unet, timesteps, encoder_hidden_states=empty)


def test_prompts_go_through_the_pipeline_for_the_chosen_steps(bench, study, reported):
    pipeline = zoo.save_text_to_image(bench.root / "sd")
    (bench.root / "data").mkdir()
    (bench.root / "data/prompts.txt").write_text("kalo mine\nsuta\n\nrivo pedu xabo\nbobo\nmika nelo\ntata\n")
    sites = {"mid": {"module": "unet.mid_block.attentions.0", "signal": "diff"}, "noised": INPUT, "out": "conv_out"}
    study("prompts", "sd", sites, inference_steps=4, steps=[0, 2])
    assert reported()["output_change"] > 0
    pipeline.scheduler.set_timesteps(4)
    timesteps = pipeline.scheduler.timesteps[[0, 2]].tolist()
    dataset = open_dataset(bench.store / "datasets/data")
    prompts, noised = [dataset[item] for item in range(len(dataset))], grids(bench, "m/noised", timesteps, 8)
    with torch.no_grad():
        encoded, _ = pipeline.encode_prompt(prompts, "cpu", 1, False)
    assert_denoised(
        noised, grids(bench, "m/out", timesteps, 8), pipeline.unet, timesteps, encoder_hidden_states=encoded
    )

    reached = []
    pipeline.unet.register_forward_pre_hook(lambda _, args: reached.append(args[0][: len(prompts)]))
    pipeline(prompts, num_inference_steps=4, latents=noised[:, 0], output_type="latent")
    torch.testing.assert_close(noised[:, 1], reached[2], atol=1e-3, rtol=1e-3)


def test_sdxl_is_told_the_size_as_its_pipeline_does(bench, study, reported):
    pipeline = zoo.save_sdxl(bench.root / "sdxl")
    study("images", "sdxl", {"mid": "mid_block", "noised": INPUT, "out": "conv_out"}, {"resolutions": [16]})
    assert reported()["output_change"] > 0
    noised, given = grids(bench, "m/noised", [250], 8), {}
    with pipeline.unet.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True):
        pipeline([""] * len(noised), num_inference_steps=1, guidance_scale=0, output_type="latent")
    condition = {key: given[key] for key in ("encoder_hidden_states", "added_cond_kwargs")}
    assert_denoised(noised, grids(bench, "m/out", [250], 8), pipeline.unet, [250], **condition)

    def generate():
        return pipeline("kalo", num_inference_steps=2, latents=noised[0], output_type="latent").images

    plain = generate()
    with load_sae(bench.store / "saes/s").attach(pipeline.unet) as attached:
        attached.scale(0, 1)
        torch.testing.assert_close(generate(), plain)
        attached.clamp(0, 10)
        assert not torch.allclose(generate(), plain, atol=1e-3)


def test_a_bare_denoiser_runs_in_bfloat16(bench, study, reported):
    pipeline = zoo.save_unet(bench.root / "ddpm")
    pipeline.scheduler.save_pretrained(bench.root / "ddpm/unet")
    study("images", "ddpm/unet", {"noised": INPUT}, {"resolutions": [8]}, precision="bfloat16")
    assert reported()["output_change"] > 0
    noised = grids(bench, "m/noised", [25], 8)
    assert torch.equal(noised, noised.bfloat16().float())
    assert_noised(noised, images(bench, 8), pipeline.scheduler, [25])
