"""`inspect`: from a checkpoint and data to a report."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from sae_pipeline import PipelineError, load_sae, open_activations, open_dataset
from sae_pipeline.cli.quickstart.inspection import inspection_settings
from sae_pipeline.cli.quickstart.request import Request
from sae_pipeline_tests.activations.references import signals
from sae_pipeline_tests.sae.foreign_files import tensors, write_saelens, write_sparsify, write_transcoder_set
from testbed import tiny
from testbed.served import served

W = tensors()


@pytest.fixture
def texts(command):
    tiny.write_texts(Path("texts"), range(8), size=1000)
    return "texts"


def settings(checkpoint, data, model="", **flags):
    return inspection_settings(Request(str(model), data, checkpoint=str(checkpoint), **flags), Path.cwd(), len)


def test_it_follows_the_checkpoint_and_the_other_commands_work_on_the_result(command, gpt2):
    stated = {"model_name": str(gpt2), "hook_name": "blocks.1.hook_resid_mid", "context_size": 24, "prepend_bos": False}
    theirs = write_saelens(Path("theirs"), W, normalize_activations="constant_norm_rescale", **stated)
    pd.DataFrame(tiny.reviews(200)).to_csv("reviews.csv", index=False)
    said = command("inspect", "theirs", "reviews.csv")
    project = Path("inspect-theirs").absolute()
    store = project / "artifacts"
    assert said.endswith(f"report:     {store}/reports/published/index.html\n")
    assert "prepend_bos" not in (store / "saes/published/manifest.json").read_text()

    window = max(open_dataset(store / "datasets/data", "val"), key=len)
    assert len(window) == 24
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    first = open_dataset(store / "datasets/data", "val")[0]
    x = signals(model.transformer.h[1].ln_2, lambda: model(first[None]))["input"][0]
    rows = open_activations(store / "memmaps/model/site", "val")
    torch.testing.assert_close(rows[: len(x)], x, atol=0.02 * x.abs().max(), rtol=0)
    x = rows[:]
    fvu = (load_sae(theirs)(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    metrics = json.loads((store / "evals/published/manifest.json").read_text())["details"]["metrics"]
    assert metrics["fvu"] == pytest.approx(float(fvu), rel=1e-3)
    assert metrics["ce_spliced"] != metrics["ce_clean"]
    with load_sae(store / "saes/published").attach() as probe:
        assert probe.token_ids("kalo mine")[0].tolist() == probe.tokenizer("kalo mine")["input_ids"]

    command("tag", "published", "reviews.csv", "out.parquet", "-p", project)
    assert pd.read_parquet("out.parquet").features.map(len).min() > 0
    with (project / "sae.yaml").open("a") as file:
        file.write("studies:\n  side: {sae: published, by: side}\n")
    assert "studies/side/index.html" in command("inspect", "theirs", "reviews.csv")
    with served(project / "sae.yaml") as server:
        assert server.tab("published").ask("features", text="kalo mine")["tokens"]


def test_a_set_on_the_hub_is_judged_at_each_layer(command, texts, gpt2, hub):
    write_transcoder_set(hub.folder / hub.commit, [tensors(seed=layer) for layer in range(3)], model_name=str(gpt2))
    assert settings("hf://lab/set", texts)["saes"]["published"]["checkpoint"] == "hf://lab/set/layer_1"
    command("inspect", "hf://lab/set", texts, "--layers", "all", "--out", "out")
    for layer in range(3):
        sae = load_sae(f"out/artifacts/saes/published__layer{layer}")
        assert torch.equal(sae.W_dec, tensors(seed=layer)["W_dec"])
        assert sae.metadata["site_names"] == {
            "hook": f"blocks.{layer}.mlp.hook_in",
            "target_hook": f"blocks.{layer}.hook_mlp_out",
        }
        manifest = Path(f"out/artifacts/saes/published__layer{layer}/manifest.json").read_text()
        assert "another site" not in manifest
        assert "It predicts" not in manifest


def test_a_local_set_is_rebuilt_only_where_a_file_changes(text_bench, tmp_path):
    folder = write_transcoder_set(tmp_path / "set", [W, W])
    sites = {"x": {"module": "transformer.h.*.mlp", "signal": "input"}, "y": "transformer.h.*.mlp"}
    text_bench.settings["activations"]["lm"] |= {"sites": sites, "layers": "0-1"}
    keys = {"checkpoint": f"{folder}/layer_*.safetensors", "data": "lm/x", "target": "lm/y"}
    text_bench.settings["saes"] = {"s": keys}
    text_bench.build("saes")
    write_transcoder_set(folder, [W, tensors(seed=1)])
    assert text_bench.build("saes") == ["saes/s__layer1"]


def test_it_harvests_what_the_report_needs_in_the_checkpoints_windows(texts, gpt2):
    folder = write_sparsify(Path("run/h.1.mlp/seed2"), W)
    Path("run/config.json").write_text(json.dumps({"model": str(gpt2), "ctx_len": 2048, "transcode": True}))
    found = settings(folder, texts)
    assert found["datasets"]["data"]["context"] == 64  # all that the model takes
    harvest = found["activations"]["model"]
    assert harvest["sites"] == {"site": {"module": "h.1.mlp", "signal": "input"}, "target": "h.1.mlp"}
    assert harvest["max_rows"] == 131_072


def test_one_of_ours_keeps_its_pictures_size_and_positions(command, image_bench):
    ((name, harvest),) = image_bench.settings["activations"].items()
    harvest["positions"] = "class"
    site = next(iter(harvest["sites"]))
    image_bench.settings["saes"] = {"s": {"data": f"{name}/{site}", "latents": 8, "k": 2, "rows": 64, "batch_size": 8}}
    image_bench.build("saes")
    command("inspect", image_bench.store / "saes/s", image_bench.root / "images", "--out", "out")
    written = yaml.safe_load(Path("out/sae.yaml").read_text())
    assert written["activations"]["model"]["positions"] == "class"
    assert Path("out/artifacts/reports/published/index.html").exists()


@pytest.mark.parametrize(
    ("stated", "flags", "message"),
    [
        ({"model_name": None}, {}, "does not say which model.*--model"),
        ({"model_name": "theirs:build"}, {}, "takes a hub name or a folder"),
        ({"hook_name": "blocks.1.attn.hook_q"}, {}, "hook_q, which is no known module"),
        ({"hook_name": None}, {}, "names no site"),
        ({}, {"layers": "0-1"}, "--layers: theirs is for one layer"),
        ({"normalize_activations": True}, {}, "norm_scaling_factor"),
    ],
)
def test_what_the_checkpoint_leaves_open_is_asked_for(texts, gpt2, stated, flags, message):
    write_saelens(Path("theirs"), W, **{"model_name": str(gpt2), "hook_name": "blocks.1.hook_resid_pre"} | stated)
    with pytest.raises(PipelineError, match=message):
        settings("theirs", texts, **flags)


def test_a_model_of_another_width_is_refused_before_any_harvest(texts, gpt2):
    write_saelens(Path("theirs"), tensors(width=16), hook_name="blocks.1.hook_resid_pre")
    with pytest.raises(PipelineError, match=r"takes rows of width 16, and .* has 32\. Correct --model"):
        settings("theirs", texts, gpt2)


def test_a_star_stands_for_the_layers_of_any_layout(texts, gpt2):
    write_saelens(Path("at_0"), W, hook_name="blocks.0.hook_resid_post", normalize_activations=True)
    shutil.copytree("at_0", "at_1")
    found = settings("at_*", texts, gpt2, layers="0-1", norm_scaling_factor=2.0)
    assert found["activations"]["model"]["sites"] == {"site": "transformer.h.*"}
    assert found["saes"]["published"] == {"checkpoint": "at_*", "data": "model/site", "norm_scaling_factor": 2.0}
