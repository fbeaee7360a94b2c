import json

import pytest
import torch

from sae_pipeline import load_sae
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.formats.checkpoint import save_sae
from sae_pipeline.dictionary.formats.sparsify import sparsify_form
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.torch_settings import default_dtype


def saved(folder, **settings):
    torch.manual_seed(0)
    config = Training(latents=40, k=4, **settings)
    sae = BUILT_IN[config.architecture](12, config)
    sae.load_state_dict({name: 0.3 * torch.randn_like(tensor) for name, tensor in sae.state_dict().items()})
    save_sae(sae, folder)
    return sae


@pytest.mark.parametrize("options", [{}, {"soft_cap": 0.5}, {"standardize": True}], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_round_trip(tmp_path, architecture, options):
    sae, x = saved(tmp_path, architecture=architecture, **options), torch.randn(2, 5, 12)
    loaded = load_sae(tmp_path)
    assert (type(loaded), loaded.config) == (type(sae), sae.config)
    torch.testing.assert_close(loaded.encode(x), sae.encode(x))
    torch.testing.assert_close(loaded(x), sae(x))


def test_standardization_is_per_row_and_undone(tmp_path):
    sae, x = saved(tmp_path, standardize=True), torch.randn(5, 12)
    torch.testing.assert_close(sae(7 * x + 3), 7 * sae(x) + 3, rtol=1e-3, atol=1e-3)
    with pytest.raises(ConfigError, match="like=x"):
        sae.decode(sae.encode(x))


def test_arrays_and_other_dtypes_are_taken_and_the_default_dtype_rounds_nothing(tmp_path):
    sae, x = saved(tmp_path, standardize=True), torch.randn(5, 12)
    assert torch.equal(sae(x.double().numpy()), sae(x))
    assert torch.equal(sae.decode(sae.encode(x).double(), like=x.numpy()), sae(x))
    assert sae.encode(x[0]).shape == (40,)
    for wrong in (x.tolist(), x):
        with pytest.raises(ConfigError, match="codes"):
            sae.decode(wrong, like=x)
    with default_dtype(torch.bfloat16):
        assert torch.equal(load_sae(tmp_path).W_dec, sae.W_dec)


def test_bad_checkpoints_are_named(tmp_path):
    with pytest.raises(DataError, match="is no checkpoint"):
        load_sae(tmp_path)
    saved(tmp_path)
    weights, config = tmp_path / "sae_weights.safetensors", tmp_path / "cfg.json"
    description = json.loads(config.read_text())
    description["metadata"]["sae_pipeline"]["format"] = 99
    config.write_text(json.dumps(description))
    with pytest.raises(DataError, match="later release"):
        load_sae(tmp_path)
    config.write_text(json.dumps({"architecture": "topk", "k": 4, "normalize_activations": "by_batch"}))
    with pytest.raises(DataError, match="by_batch`, which cannot be opened"):
        load_sae(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(DataError, match="damaged"):
        load_sae(tmp_path)


@pytest.mark.parametrize("settings", [{"architecture": "batchtopk"}, {"soft_cap": 1}], ids=str)
def test_sparsify_gets_only_plain_topk(tmp_path, settings):
    with pytest.raises(ConfigError, match="only plain TopK"):
        sparsify_form(saved(tmp_path, **settings))
