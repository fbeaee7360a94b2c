"""Gemma Scope 2, circuit-tracer's sets and sparsify's folders, against their formulas in float64."""

import json
import sys

import pytest
import torch

from sae_pipeline import PipelineError, load_sae
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.sae.foreign_files import (
    tensors,
    write_gemma_scope,
    write_gemma_scope_2,
    write_sparsify,
    write_transcoder_set,
)
from sae_pipeline_tests.sae.test_foreign import B_DEC, B_ENC, THRESHOLD, D, E, W, X, agrees, hooks_of

PRE = X @ E + B_ENC
JUMPED = PRE * (PRE > THRESHOLD)
JUMPRELU = W | {"threshold": THRESHOLD}
SKIP = torch.randn(32, 32, generator=torch.Generator().manual_seed(2))


def top_5(pre):
    return pre.relu() * (pre >= pre.topk(5).values[:, -1:])


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    ("kind", "point", "hook"),
    [
        ("resid_post", "output", "hook_resid_post"),
        ("attn_out_all", "self_attn.o_proj.input", "attn.hook_z"),
        ("mlp_out", "post_feedforward_layernorm.output", "hook_mlp_out"),
        ("transcoder_all", "pre_feedforward_layernorm.output", "mlp.hook_in"),
    ],
)
def test_gemma_scope_2_with_and_without_its_config(hub, kind, point, hook, has_config):
    is_transcoder = "transcoder" in kind
    config = {"model_name": "gemma-v3-270m-pt", "l0": 20, "type": "transcoder" if is_transcoder else "sae"}
    config["hf_hook_point_in"] = f"model.layers.12.{point}"
    config["hf_hook_point_out"] = f"model.layers.12.{point.replace('pre_', 'post_')}"
    inner = f"{kind}/layer_12_width_16k_l0_small"
    weights = JUMPRELU | ({"affine_skip_connection": SKIP} if is_transcoder else {})
    write_gemma_scope_2(hub.folder / hub.commit / inner, weights, **(config if has_config else {}))
    sae = load_sae(f"hf://lab/{'renamed' if has_config else 'gemma-scope-2-270m-pt'}/{inner}")
    agrees(sae, JUMPED, JUMPED @ D + B_DEC + X @ SKIP.double() * is_transcoder)
    assert hooks_of(sae) == (f"blocks.12.{hook}", "blocks.12.hook_mlp_out" if is_transcoder else None)
    assert sae.metadata["foreign"]["model"] == "google/gemma-3-270m"


def test_a_set_opens_layer_by_layer_from_a_folder_and_the_hub(hub):
    layers = [tensors(seed=1), W, JUMPRELU | {"W_skip": SKIP}]
    folder = write_transcoder_set(hub.folder / hub.commit / "set", layers, model_name="gpt2")
    for start in (folder, "hf://lab/sets/set"):
        agrees(load_sae(f"{start}/layer_1"), PRE.relu())
        agrees(sae := load_sae(f"{start}/layer_2.safetensors"), JUMPED, JUMPED @ D + B_DEC + X @ SKIP.double().T)
        assert hooks_of(sae) == ("blocks.2.mlp.hook_in", "blocks.2.mlp.hook_out")
        assert sae.metadata["foreign"]["model"] == "openai-community/gpt2"
        with pytest.raises(PipelineError, match=r"set is a set with a transcoder for each layer.*set/layer_0"):
            load_sae(start)
        with pytest.raises(PipelineError, match="no file for layer 3"):
            load_sae(f"{start}/layer_3")
    assert not any(path.endswith("layer_0.safetensors") for _, path in hub.requests)


def test_a_set_may_be_topk_or_list_gemma_scopes_files(hub, tmp_path):
    agrees(load_sae(write_transcoder_set(tmp_path / "top", [W], activation="topk", k=5) / "layer_0"), top_5(PRE))
    write_gemma_scope(hub.folder / hub.commit / "one", JUMPRELU)
    write_gemma_scope_2(hub.folder / ("b" * 40) / "two", JUMPRELU)
    listed = ["one/params.npz", f"two/params.safetensors?revision={'b' * 40}", "gone/params.npz"]
    write_transcoder_set(tmp_path / "listing", [], transcoders=[f"hf://lab/scope/{each}" for each in listed])
    for layer in (0, 1):
        agrees(load_sae(tmp_path / f"listing/layer_{layer}"), JUMPED)
    with pytest.raises(DataError, match=r"lists hf://lab/scope/gone/params\.npz, and the hub has no such file"):
        load_sae(tmp_path / "listing/layer_2")


def test_a_set_may_list_files_in_its_own_folders(hub):
    folder = write_transcoder_set(
        hub.folder / hub.commit, [], transcoders=["layer_0/params.npz", "layer_1/a/params.npz"]
    )
    for inner in ("layer_0", "layer_1/a"):
        write_gemma_scope(folder / inner, JUMPRELU)
    for location in (f"{start}/layer_{layer}" for start in (folder, "hf://lab/set") for layer in (0, 1)):
        agrees(sae := load_sae(location), JUMPED)
        assert sae.wiring.kind == "transcoder"


def test_a_renamed_gemma_scope_transcoder_is_known_by_its_folder_or_its_target(text_bench, tmp_path):
    folder = write_gemma_scope(tmp_path / "my-transcoders/layer_1/width_16k/average_l0_7", JUMPRELU)
    assert load_sae(folder).wiring.kind == "transcoder"
    text_bench.settings["activations"]["lm"]["sites"] = {"x": "transformer.h.1.ln_2", "y": "transformer.h.1.mlp"}
    nameless = write_gemma_scope(tmp_path / "copy", JUMPRELU)
    text_bench.settings["saes"] = {"s": {"checkpoint": nameless, "data": "lm/x", "target": "lm/y"}}
    text_bench.build("saes")
    assert load_sae(text_bench.store / "saes/s").wiring.kind == "transcoder"


def test_what_these_layouts_cannot_honour_is_refused_by_name(tmp_path):
    refused = {
        "nothing says whether it is an SAE or a transcoder": write_gemma_scope_2(tmp_path / "a", JUMPRELU),
        "`type: clt`": write_gemma_scope_2(tmp_path / "b", JUMPRELU, type="clt"),
        "names the site model.norm": write_gemma_scope_2(tmp_path / "c", JUMPRELU, hf_hook_point_in="model.norm"),
        "`activation: gelu`": write_transcoder_set(tmp_path / "d", [W], activation="gelu") / "layer_0",
        "below zero": write_transcoder_set(tmp_path / "e", [W | {"threshold": -THRESHOLD}]) / "layer_0",
        "`log_thresholds`": write_transcoder_set(tmp_path / "f", [W | {"log_thresholds": THRESHOLD}]) / "layer_0",
        "lacks the files of layer 0": write_transcoder_set(tmp_path / "g", [], model_kind="cross_layer_transcoder"),
    }
    for cause, location in refused.items():
        with pytest.raises(DataError, match=cause):
            load_sae(location)


@pytest.mark.parametrize("has_skip", [False, True])
@pytest.mark.parametrize("has_run_config", [True, False])
def test_sparsifys_early_transcoders_subtract_their_bias(tmp_path, has_skip, has_run_config):
    weights = W | ({"W_skip": SKIP} if has_skip else {})
    folder = write_sparsify(tmp_path / "layers.3.mlp", weights, skip_connection=has_skip, normalize_decoder=True)
    if has_run_config:
        (tmp_path / "config.json").write_text(json.dumps({"transcode": True}))
    sae = load_sae(folder)
    codes = top_5((X - B_DEC) @ E + B_ENC)
    agrees(sae, codes, codes @ D + B_DEC + X @ SKIP.double().T * has_skip)
    assert sae.wiring.kind == "transcoder"
    assert [sae.metadata["foreign"][key] for key in ("signal", "target_module")] == ["input", "layers.3.mlp"]


def test_an_sae_of_that_time_on_an_mlp_stays_an_sae(tmp_path):
    weights = W | {"W_dec": torch.nn.functional.normalize(W["W_dec"])}
    folder = write_sparsify(tmp_path / "layers.3.mlp", weights, skip_connection=False, normalize_decoder=True)
    assert load_sae(folder).wiring.kind == "SAE"


@pytest.mark.parametrize(
    ("run", "inner", "hook", "module"),
    [
        ("run", "layer_3.pt", "blocks.3.hook_resid_pre", None),
        ("run", "layer_3", "blocks.3.hook_resid_pre", None),
        ("run", "layers.3", None, "layers.3"),
        ("run", "h.3.mlp/seed1", None, "h.3.mlp"),
        ("run", "final_layer_norm", None, "final_layer_norm"),
        ("run/best/layers.3/seed0", "layers.3/seed0", None, "layers.3"),
        ("", "embed_tokens", None, "embed_tokens"),
    ],
)
def test_sparsifys_model_and_site_are_found_in_each_of_its_layouts(hub, run, inner, hook, module):
    top = hub.folder / hub.commit
    folder = write_sparsify(top / run / inner, W)
    (top / run / "config.json").write_text(json.dumps({"model": "a/b", "ctx_len": 64, "hookpoints": [inner]}))
    for location in (folder, f"hf://lab/saes/{folder.relative_to(top)}"):
        stated = load_sae(location).metadata["foreign"]
        assert [stated[key] for key in ("model", "context", "hook", "module")] == ["a/b", 64, hook, module]


def test_a_listed_name_asks_for_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    with pytest.raises(ConfigError, match="needs the `saelens` extra"):
        load_sae("saelens:gpt2-small-res-jb/blocks.8.hook_resid_pre")
