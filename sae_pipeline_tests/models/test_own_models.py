import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from sae_pipeline import load_sae
from sae_pipeline.config import user_code
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.activations.references import assert_rows_equal, grid_rows, stored
from sae_pipeline_tests.models import zoo
from sae_pipeline_tests.torch_settings import default_dtype
from testbed.workbench import after_waiting


def convnet():
    return nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.ReLU(), nn.Conv2d(6, 4, 1))


@pytest.fixture
def own(bench, study):
    zoo.write_own_models(bench.root)
    model = convnet()
    save_file(model.state_dict(), bench.root / "w.safetensors")
    options = {"weights": "w.safetensors", "model_args": {"width": 6}, "dataset": {"resolutions": [8]}}
    return model, study("images", "own_models:convnet", {"before": "0", "after": "1"}, **options)


@pytest.mark.parametrize("placement", [None, {"0": "cpu", "1": "cpu", "2": "disk"}])
def test_a_factory_and_weights_file_give_that_models_rows(bench, own, reported, placement):
    model, settings = own
    settings["device_map"] = placement
    assert reported()["output_change"] > 0
    assert_rows_equal(bench, "m/before", "data", lambda image: grid_rows(model[0](image[8][None] / 255)))


def test_changed_weights_or_source_rebuild(bench, own):
    bench.build("memmaps")
    assert bench.build("memmaps") == []
    model = convnet()
    save_file(model.state_dict(), bench.root / "w.safetensors")
    assert "shards/m" in bench.build("memmaps")
    assert_rows_equal(bench, "m/after", "data", lambda image: grid_rows(model[:2](image[8][None] / 255)))

    (bench.root / "own_parts.py").write_text(zoo.OWN_PARTS.replace("ReLU", "SiLU"))
    bench.build("memmaps")
    torch.testing.assert_close(stored(bench, "m/after")[:], nn.functional.silu(stored(bench, "m/before")[:]))


@pytest.mark.parametrize("part", ["weights", "source"])
def test_a_changed_model_is_never_taken_for_the_one_that_was_hashed(bench, own, reported, part):
    def change():
        if part == "weights":
            save_file(convnet().state_dict(), bench.root / "w.safetensors")
        else:
            (bench.root / "own_parts.py").write_text((bench.root / "own_parts.py").read_text() + "# edited\n")

    with pytest.raises(DataError, match="own_models:convnet changed after its step began"):
        bench.build("shards", after_waiting(change))
    reported()
    sae = load_sae(bench.store / "saes/s")
    change()
    with pytest.raises(ConfigError, match=r"own_models:convnet, which has changed.*pass the model"), sae.attach():
        pass
    with sae.attach(own[0]) as attached:
        assert attached.codes(torch.zeros((3, 8, 8), dtype=torch.uint8)).shape[:2] == (1, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "absent:convnet"}, "Cannot find the module 'absent'"),
        ({"model": "own_models:convent"}, "Did you mean 'convnet'"),
        ({"model_args": {"depth": 2}}, "own_models:convnet failed.*depth"),
        ({"model_args": {"width": 7}}, r"w\.safetensors is not a plain state dict.*size mismatch"),
        ({"weights": "whole.pt"}, r"whole\.pt is not a plain state dict"),
        ({"timesteps": [3]}, "need a diffusers model"),
    ],
)
def test_mistakes_are_named(bench, own, change, message):
    model, settings = own
    torch.save(model, bench.root / "whole.pt")
    settings |= change
    with pytest.raises(ConfigError, match=message):
        bench.build("shards")


def test_a_text_model_with_positions_first_and_no_mask(bench, study, reported, gpt2):
    zoo.write_own_models(bench.root)
    model = user_code.import_object("own_models:Tagger", bench.root)().eval()
    torch.save(model.state_dict(), bench.root / "w.pt")
    settings = study("text", "own_models:Tagger", {"a": "layer"}, {"tokenizer": gpt2}, weights="w.pt")
    with pytest.raises(ConfigError, match=r"sites\.a .* positions come first.*batch_axis: 1"):
        bench.build()
    settings["sites"]["a"] = {"module": "layer", "batch_axis": 1}
    assert reported()["output_change"] > 0
    assert_rows_equal(bench, "m/a", "data", lambda ids: model(ids[None])[0])

    sae = load_sae(bench.store / "saes/s")
    with sae.attach() as attached:
        hidden = model(attached.token_ids("kalo mine"))[0, 1:]
        texts, own = ["kalo mine", "suta rivo pedu xabo"], slice(1, 1 + len(hidden))
        torch.testing.assert_close(attached.codes(texts)[0, own], sae.encode(hidden), atol=1e-4, rtol=1e-4)
        attached.splice()
        torch.testing.assert_close(attached.run(texts)[0, own], sae(hidden), atol=1e-4, rtol=1e-4)


def test_attach_draws_the_harvests_weights_whatever_the_default_dtype(bench, own):
    del own[1]["weights"]
    bench.build("saes")
    sae = load_sae(bench.store / "saes/s")
    with sae.attach() as plain, default_dtype(torch.float64), sae.attach() as attached:
        torch.testing.assert_close(attached.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_pixels_are_patches(bench, study, reported):
    settings = study("images", "pixels", {"patches": "patches"}, {"resolutions": [8]}, patch_size=4)
    del settings["sites"]
    metrics = reported()
    assert metrics["probe"]["raw_accuracy"] == 1
    assert len(list((bench.store / "reports/s").glob("atoms-*.png"))) == 1

    def patches(image):
        return torch.stack([image[8][:, y : y + 4, x : x + 4].flatten() for y in (0, 4) for x in (0, 4)]) / 255

    assert assert_rows_equal(bench, "m/patches", "data", patches)[0] == [0, 1, 2, 3]
    settings["patch_size"] = 3
    with pytest.raises(ConfigError, match="patch_size: 3 must divide the resolution, 8"):
        bench.build()
