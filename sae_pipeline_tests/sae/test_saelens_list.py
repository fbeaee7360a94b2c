"""Each loader that SAELens's list uses, on its release's layout with random weights, from a mock hub.

The configs of Gemma Scope 2, Llama Scope and the Qwen3 transcoders have the published values, apart from their sizes.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from sae_pipeline_tests.sae import foreign_files as files
from sae_pipeline_tests.servers import served

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
W = files.tensors(latents=64)
JUMPRELU = W | {"threshold": torch.linspace(0.1, 1, 64)}
LINEAR = {"encoder.weight": W["W_enc"].T, "encoder.bias": W["b_enc"]}
LINEAR |= {"decoder.weight": W["W_dec"].T, "decoder.bias": W["b_dec"]}
OPENED = {
    "gpt2-small-resid-mid-v5-32k/blocks.0.hook_resid_mid": ("openai-community/gpt2", "0.hook_resid_mid"),
    "mistral-7b-res-wg/blocks.8.hook_resid_pre": ("mistralai/Mistral-7B-v0.1", "8.hook_resid_pre"),
    "gemma-scope-9b-it-res/layer_20/width_131k/average_l0_13": ("google/gemma-2-9b-it", "20.hook_resid_post"),
    "gemma-scope-2b-pt-transcoders/layer_0/width_16k/average_l0_76": ("google/gemma-2-2b", "0.ln2.hook_normalized"),
    "gemma-scope-2-1b-pt-res/layer_13_width_16k_l0_medium": ("google/gemma-3-1b-pt", "13.hook_resid_post"),
    "gemma-scope-2-270m-pt-att/layer_12_width_16k_l0_big": ("google/gemma-3-270m", "12.attn.hook_z"),
    "gemma-scope-2-270m-pt-transcoders-all/layer_0_width_16k_l0_big_affine": ("google/gemma-3-270m", "0.mlp.hook_in"),
    "llama_scope_lxr_8x/l8r_8x": ("meta-llama/Llama-3.1-8B", "8.hook_resid_post"),
    "llama_scope_r1_distill/l0r_800m_slimpajama": ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "0.hook_resid_post"),
    "gpt-oss-20b-andyrdt/resid_post_layer_3_trainer_0": ("openai/gpt-oss-20b", "3.hook_resid_post"),
    "deepseek-r1-distill-llama-8b-qresearch/blocks.19.hook_resid_post": (
        "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
        "19.hook_resid_post",
    ),
    "qwen-scope-3.5-2b-base-w32k-l50/layer0": ("Qwen/Qwen3.5-2B-Base", "0.hook_resid_post"),
    "goodfire-llama-3.1-8b-instruct/layer_19": ("meta-llama/Llama-3.1-8B-Instruct", "19.hook_resid_post"),
    "mwhanna-qwen3-4b-transcoders/layer_0": ("Qwen/Qwen3-4B", "0.mlp.hook_in"),
}
REFUSED = {
    "gpt2-small-hook-z-kk/blocks.0.hook_z": "fold_value_biases",
    "mntss-gemma-2-2b-2.5m-clt-as-per-layer/layer_0": "cross-layer",
    "temporal-sae-gemma-2-2b/blocks.12.hook_resid_post": "temporal",
    "gemma-2-2b-res-befond-50m/layer_12/width_16k": "BeFOND",
    "qwen-scope-3.5-2b-base-w32k-l50/layer1": "no pickle is run",
    "qwen-scope-3.5-2b-base-w32k-l50/layer2": "could not load it from Qwen/SAE-Res",
    "gpt2-small-res-bj/blocks.8.hook_resid_pre": "no release 'gpt2-small-res-bj'.*gpt2-small-res-jb",
    "gpt2-small-res-jb/blocks.8.hook_resid_post": "has no SAE.*blocks.8.hook_resid_pre",
}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_json(file, value):
    file.write_text(json.dumps(value))


def write_releases(top):
    old = {"dtype": "torch.float32", "context_size": 64}
    topk = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 32}, "normalize_activations": "layer_norm"}
    site = {"model_name": "gpt2-small", "hook_name": "blocks.0.hook_resid_mid"}
    files.write_saelens(top / "v5_32k_layer_0", W, **old, **topk, **site)
    site = {"model_name": "mistral-7b", "hook_point": "blocks.8.hook_resid_pre"}
    files.write_saelens(top / "mistral_7b_layer_8", W, **old, **site, normalize_activations=True)

    for inner in ("layer_20/width_131k/average_l0_13", "layer_0/width_16k/average_l0_76"):
        files.write_gemma_scope(top / inner, JUMPRELU)
    config = dict.fromkeys(("hf_hook_point_in", "hf_hook_point_out"), "model.layers.13.output")
    config |= {"model_name": "google/gemma-3-1b-pt", "affine_connection": False, "type": "sae"}
    files.write_gemma_scope_2(top / "resid_post/layer_13_width_16k_l0_medium", JUMPRELU, **config)
    files.write_gemma_scope_2(top / "attn_out/layer_12_width_16k_l0_big", JUMPRELU)
    skip = {"affine_skip_connection": W["W_dec"][:32].clone()}
    files.write_gemma_scope_2(top / "transcoder_all/layer_0_width_16k_l0_big_affine", JUMPRELU | skip)

    files.write_tensors(top / "Llama3_1-8B-Base-L8R-8x/checkpoints/final.safetensors", LINEAR)
    config = {"d_model": 32, "d_sae": 64, "hook_point_in": "blocks.8.hook_resid_post", "act_fn": "jumprelu"}
    config |= {"jump_relu_threshold": 0.2021484375, "dataset_average_activation_norm": {"in": 6.3125, "out": 6.3125}}
    write_json(top / "Llama3_1-8B-Base-L8R-8x/hyperparams.json", config)
    folder = top / "800M-Slimpajama-0-OpenR1-Math-220k/L0R"
    files.write_tensors(folder / "sae_weights.safetensors", LINEAR | {"log_jumprelu_threshold": JUMPRELU["threshold"]})
    config = {"d_model": 32, "expansion_factor": 2, "hook_point_in": "blocks.0.hook_resid_post"}
    write_json(folder / "config.json", config)

    state = LINEAR | {"b_dec": W["b_dec"], "threshold": torch.tensor(0.7)}
    trainer = {"layer": 3, "lm_name": "openai/gpt-oss-20b", "activation_dim": 32, "dict_size": 64, "k": 8}
    files.write_dictionary_learning(top / "resid_post_layer_3/trainer_0", state, "BatchTopKSAE", **trainer)
    files.write_tensors(top / "DeepSeek-R1-Distill-Llama-8B-SAE-l19.pt", LINEAR)
    files.write_tensors(top / "layer0.sae.pt", W | {"W_enc": W["W_enc"].T, "W_dec": W["W_dec"].T})
    files.write_tensors(top / "layer1.sae.pt", {"W_enc": MakesFolder(top / "ran")})
    renamed = {name.replace(".", "_linear."): each for name, each in LINEAR.items()}
    files.write_tensors(top / "Llama-3.1-8B-Instruct-SAE-l19.pth", renamed)
    files.write_transcoder_set(top, [W], model_name="Qwen/Qwen3-4B")
    sizes = {"d_model": 32, "d_feature": 64, "batch_size": 8192}
    write_json(top / "wandb-config.yaml", {key: {"value": value} for key, value in sizes.items()})


@pytest.fixture(scope="module")
def found(tmp_path_factory, peers_python):
    root = tmp_path_factory.mktemp("list")
    write_json(root / "names.json", [*OPENED, *REFUSED])
    with served(root / "hub") as hub:
        hub.repositories = r"[\w.-]+/[\w.-]+"
        write_releases(hub.folder / hub.commit)
        environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(root / "cache"), "HF_TOKEN": "hf_dummy"}
        environment["PYTHONPATH"] = str(REPOSITORY)
        command = [peers_python, Path(__file__).with_name("peer_list.py"), root]
        subprocess.run(command, env=os.environ | environment, check=True)
        assert not (hub.folder / hub.commit / "ran").exists()
    return json.loads((root / "found.json").read_text())


@pytest.mark.parametrize("name", OPENED)
def test_codes_and_reconstructions_equal_saelens(found, name):
    assert "refused" not in found[name], found[name]
    assert max(found[name]["errors"]) < 1e-5
    assert (found[name]["model"], found[name]["hook"].removeprefix("blocks.")) == OPENED[name]


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_by_name(found, name):
    assert re.search(f"^saelens:{re.escape(name)}.*{REFUSED[name]}", found[name]["refused"])


def test_every_loader_of_the_list_is_covered_and_the_docs_have_its_counts(found):
    covered = {found["loaders"].get(name.partition("/")[0]) for name in (*OPENED, *REFUSED)}
    assert covered == set(found["loaders"].values())
    docs = (REPOSITORY / "docs/checkpoints.md").read_text()
    assert f"{found['verdicts']['opens']:,} of the {sum(found['verdicts'].values()):,}" in docs
