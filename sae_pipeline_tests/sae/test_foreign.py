"""Other libraries' conventions, against their formulas in float64."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from sae_pipeline import PipelineError, load_sae
from sae_pipeline.analysis.exports.checkpoints import export_checkpoint
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.activations.references import signals
from sae_pipeline_tests.sae.foreign_files import tensors, write_dictionary_learning, write_gemma_scope, write_saelens

W = tensors()
E, D, B_ENC, B_DEC = (W[name].double() for name in ("W_enc", "W_dec", "b_enc", "b_dec"))
X = torch.randn(64, 32, generator=torch.Generator().manual_seed(1)).double() + 0.5
THRESHOLD = torch.linspace(0.1, 1, 48)
TEXT = "kalo mine suta rivo"


def relu_codes(x):
    return ((x - B_DEC) @ E + B_ENC).relu()


def agrees(sae, codes, reconstruction=None):
    torch.testing.assert_close(sae.encode(X).double(), codes, atol=1e-4, rtol=1e-4)
    reconstruction = codes @ D + B_DEC if reconstruction is None else reconstruction
    torch.testing.assert_close(sae(X).double(), reconstruction, atol=1e-4, rtol=1e-4)


def hooks_of(sae):
    return sae.metadata["foreign"]["hook"], sae.metadata["foreign"]["target_hook"]


@pytest.mark.parametrize("is_centred", [False, True])
def test_rows_are_scaled_to_one_norm_and_back(tmp_path, is_centred):
    stated = {"hook_name": "blocks.1.hook_resid_pre", "normalize_activations": "constant_norm_rescale"}
    sae = load_sae(write_saelens(tmp_path / "a", W, **stated), center_writing_weights=is_centred)
    export_checkpoint(sae, tmp_path / "again", "saelens")
    mean = X.mean(1, keepdim=True) * is_centred
    scale = 32**0.5 / (X - mean).norm(dim=1, keepdim=True)
    codes = relu_codes((X - mean) * scale)
    for each in (sae, load_sae(tmp_path / "again")):
        agrees(each, codes, (codes @ D + B_DEC) / scale + mean)
    torch.testing.assert_close(sae.encode(torch.zeros(32)).double(), relu_codes(0 * X[0]), atol=1e-5, rtol=1e-5)
    assert '"normalize_activations": "constant_norm_rescale"' in (tmp_path / "again/cfg.json").read_text()
    with pytest.raises(ConfigError, match="like=x"):
        sae.decode(codes)
    with pytest.raises(ConfigError, match="sparsify has no `constant_norm_rescale`"):
        export_checkpoint(sae, tmp_path / "other", "sparsify")


@pytest.mark.parametrize("stated", ["expected_average_only_in", True])
def test_a_missing_scale_is_asked_for_and_applied(tmp_path, stated):
    write_saelens(tmp_path, W, normalize_activations=stated)
    with pytest.raises(ConfigError, match=r"expected_average_only_in.*norm_scaling_factor"):
        load_sae(tmp_path)
    codes = relu_codes(3 * X)
    agrees(load_sae(tmp_path, norm_scaling_factor=3), codes, (codes @ D + B_DEC) / 3)


@pytest.mark.parametrize("how", ["stated", "given", "known"])
def test_centred_rows_are_centred_and_get_their_mean_back(tmp_path, how):
    stated = {"model_from_pretrained_kwargs": {"center_writing_weights": True}} if how == "stated" else {}
    folder = tmp_path / ("GPT2-Small-SAEs-Reformatted" if how == "known" else "sae")
    write_saelens(folder, W, hook_point="blocks.1.hook_resid_pre", **stated)
    sae, mean = load_sae(folder, center_writing_weights=how == "given" or None), X.mean(1, keepdim=True)
    export_checkpoint(sae, tmp_path / "again", "saelens")
    for each in (sae, load_sae(tmp_path / "again")):
        agrees(each, codes := relu_codes(X - mean), codes @ D + B_DEC + mean)


def test_layer_norm_and_a_fine_tuned_scale(tmp_path):
    factors = torch.linspace(0.5, 2, 48)
    write_saelens(tmp_path, W | {"finetuning_scaling_factor": factors}, normalize_activations="layer_norm")
    deviation, mean = torch.std_mean(X, 1, keepdim=True)
    codes = relu_codes((X - mean) / (deviation + 1e-5))
    agrees(load_sae(tmp_path), codes, (codes * factors @ D + B_DEC) * deviation + mean)


@pytest.mark.parametrize(
    ("stated", "extra", "named"),
    [
        ({"normalize_activations": "constant_scalar_rescale"}, {}, "constant_scalar_rescale"),
        ({"activation_fn_str": "tanh-relu"}, {}, "tanh-relu"),
        ({"architecture": "temporal"}, {}, "architecture: temporal"),
        ({"activation_fn": "topk", "activation_fn_kwargs": {"k": 2, "signed": True}}, {}, "signed"),
        ({"hook_name": "blocks.0.attn.hook_z", "model_from_pretrained_kwargs": {"fold_value_biases": 1}}, {}, "fold_v"),
        ({}, {"W_skip": torch.eye(32)}, "W_skip"),
        ({"architecture": "jumprelu"}, {}, "lacks 'threshold'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, stated, extra, named):
    with pytest.raises(DataError, match=named):
        load_sae(write_saelens(tmp_path, W | extra, **stated))


def test_gemma_scope_from_a_folder_a_file_and_the_hub(tmp_path, hub):
    inner = "layer_3/width_16k/average_l0_14"
    folder = write_gemma_scope(tmp_path / "gemma-scope-2b-pt-mlp" / inner, W | {"threshold": THRESHOLD})
    shutil.copytree(folder, hub.folder / hub.commit / inner)
    pre = X @ E + B_ENC
    for location in (
        folder,
        folder / "params.npz",
        f"hf://lab/scope/{inner}",
        f"hf://lab/scope@main/{inner}/params.npz",
    ):
        agrees(load_sae(location), pre * (pre > THRESHOLD))
    stated = load_sae(folder).metadata["foreign"]
    assert [stated[key] for key in ("model", "hook", "l0")] == ["google/gemma-2-2b", "blocks.3.hook_mlp_out", 14]
    with pytest.raises(ConfigError, match="scope/layer_3 is no checkpoint"):
        load_sae("hf://lab/scope/layer_3")
    transcoder = load_sae(shutil.copytree(folder, tmp_path / "gemma-scope-2b-pt-transcoders" / inner))
    agrees(transcoder, pre * (pre > THRESHOLD))
    assert transcoder.wiring.kind == "transcoder"
    assert hooks_of(transcoder) == ("blocks.3.ln2.hook_normalized", "blocks.3.hook_mlp_out")


def test_each_class_of_dictionary_learning(tmp_path):
    linear = {"encoder.weight": W["W_enc"].T, "decoder.weight": W["W_dec"].T}
    biased, plain, bare = linear | {"encoder.bias": W["b_enc"]}, relu_codes(X), X @ E + B_ENC
    top = {"k": torch.tensor(5), "threshold": torch.tensor(0.7)}
    gated = {"decoder_bias": W["b_dec"], "gate_bias": W["b_enc"], "r_mag": THRESHOLD, "mag_bias": -THRESHOLD}
    magnitudes = ((X - B_DEC) @ E * THRESHOLD.exp() - THRESHOLD).relu()
    cases = {
        "AutoEncoder": (biased | {"bias": W["b_dec"]}, plain),
        "AutoEncoderNew": (biased | {"decoder.bias": W["b_dec"]}, bare.relu()),
        "GatedAutoEncoder": (linear | gated, magnitudes * (plain > 0)),
        "JumpReluAutoEncoder": (W | {"threshold": THRESHOLD}, bare * (bare > THRESHOLD)),
        "AutoEncoderTopK": (biased | top | {"b_dec": W["b_dec"]}, plain * (plain >= plain.topk(5).values[:, -1:])),
        "BatchTopKSAE": (biased | top | {"b_dec": W["b_dec"]}, plain * (plain > 0.7)),
        "MatryoshkaBatchTopKSAE": (W | top | {"group_sizes": torch.tensor([8, 40])}, plain * (plain > 0.7)),
    }
    for name, (state, codes) in cases.items():
        stated = {"layer": 8, "lm_name": "pythia-70m", "submodule_name": "resid_post_layer_8"}
        agrees(sae := load_sae(write_dictionary_learning(tmp_path / name, state, name, **stated)), codes)
    assert [sae.metadata["foreign"][key] for key in ("model", "hook")] == [
        "EleutherAI/pythia-70m",
        "blocks.8.hook_resid_post",
    ]


def test_no_pickle_is_run_and_damage_is_named(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DataError, match="no pickle is run"):
        load_sae(write_dictionary_learning(tmp_path / "a", {"bias": MakesFolder()}, "AutoEncoder"))
    assert not (tmp_path / "ran").exists()
    for file in (tmp_path / "a/ae.pt", write_gemma_scope(tmp_path / "b", W) / "params.npz"):
        for size in (200, 0):
            file.write_bytes(file.read_bytes()[:size])
            with pytest.raises(PipelineError, match="damaged"):
                load_sae(file)


@pytest.mark.parametrize(
    ("hook", "module", "signal"),
    [
        ("hook_resid_pre", "", "input"),
        ("hook_mlp_out", ".mlp", "output"),
        ("attn.hook_z", ".attn.c_proj", "input"),
    ],
)
def test_it_attaches_by_its_hook_name(tmp_path, gpt2, hook, module, signal):
    sae = load_sae(write_saelens(tmp_path, W, metadata={"hook_name": f"blocks.1.{hook}", "model_name": str(gpt2)}))
    probe = sae.attach()
    x = signals(probe.model.get_submodule(f"transformer.h.1{module}"), lambda: probe.run(TEXT))[signal]
    torch.testing.assert_close(probe.codes(TEXT)[:, 1:], sae.encode(x[:, 1:]))


def test_an_unknown_site_or_model_is_asked_for(tmp_path, gpt2):
    sae = load_sae(write_saelens(tmp_path, W, hook_name="blocks.1.hook_mlp_in", prepend_bos=False))
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    with pytest.raises(ConfigError, match="records no model"):
        sae.attach()
    with pytest.raises(ConfigError, match=r"No module of a gpt2 model is known for blocks.1.hook_mlp_in.*module="):
        sae.attach(model)
    with sae.attach(model, module="h.1.ln_2", signal="input") as probe:
        assert probe.token_ids(TEXT)[0].tolist() == probe.tokenizer(TEXT)["input_ids"]
        x = signals(model.transformer.h[1].ln_2, lambda: probe.run(TEXT))["input"]
        torch.testing.assert_close(probe.codes(TEXT), sae.encode(x))
    with sae.attach(model, module="h.1.mlp.c_fc") as probe, pytest.raises(ConfigError, match=r"width 32, and .* 128"):
        probe.codes(TEXT)
