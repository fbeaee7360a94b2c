"""`init_from`."""

import json
import shutil

import numpy as np
import pytest
import torch

from sae_pipeline import load_sae
from sae_pipeline.analysis.exports.checkpoints import export_checkpoint
from sae_pipeline.errors import ConfigError
from testbed import tiny


@pytest.fixture
def pair(array_bench):
    """`t` has ten steps on other rows with the same features."""
    np.save(array_bench.root / "other.npy", tiny.planted_rows(16384)[0][8192:])
    array_bench.settings["activations"]["other"] = {"arrays": {"x": "other.npy"}, "val_fraction": 0.2}
    array_bench.settings["saes"]["s"]["rows"] = 128 * 300
    array_bench.settings["saes"]["t"] = {"data": "other/x", "k": 3, "rows": 1280, "batch_size": 128, "init_from": "s"}
    return array_bench


def fvu(bench, name):
    return bench.manifest(f"saes/{name}")["details"]["metrics"]["fvu"]


def cosines(bench):
    return torch.cosine_similarity(*(load_sae(bench.store / f"saes/{name}").W_dec[:64] for name in "st"))


@pytest.mark.parametrize(
    "more", [{}, {"architecture": "matryoshka"}, {"architecture": "jumprelu"}, {"latents": 80}], ids=str
)
@pytest.mark.parametrize("scale", [1, 20])
def test_it_starts_ahead_and_with_the_same_numbers(pair, more, scale):
    np.save(pair.root / "other.npy", scale * np.load(pair.root / "other.npy") - (scale - 1))
    pair.settings["saes"]["t"] |= more
    pair.settings["saes"]["cold"] = pair.settings["saes"]["t"] | {"init_from": None, "latents": 64}
    pair.build("saes")
    assert load_sae(pair.store / "saes/t").latents == more.get("latents", 64)
    assert fvu(pair, "t") < 0.7 * fvu(pair, "cold")
    assert cosines(pair).median() > 0.9
    assert json.loads((pair.store / "saes/t/lineage.json").read_text())["versions"][0]["init_from"] == "s"


@pytest.mark.parametrize("on_new_data", ["retrain", "continue"])
def test_a_new_start_retrains_unless_the_sae_continues(pair, on_new_data):
    pair.settings["saes"]["t"]["on_new_data"] = on_new_data
    pair.build("saes")
    before = load_sae(pair.store / "saes/t").W_dec
    pair.settings["saes"]["s"]["seed"] = 1
    assert pair.build("saes") == ["saes/s", "saes/t"]
    assert torch.equal(load_sae(pair.store / "saes/t").W_dec, before) == (on_new_data == "continue")


@pytest.mark.parametrize("library", ["saelens", "sparsify"])
def test_a_folder_and_a_hub_url(pair, hub, library):
    pair.build("saes")
    export_checkpoint(load_sae(pair.store / "saes/s"), pair.root / "theirs", library)
    shutil.copytree(pair.root / "theirs", hub.folder / hub.commit / "layer/3")
    expected = load_sae(pair.store / "saes/t").W_dec
    for location in ("theirs", "hf://lab/saes/layer/3"):
        pair.settings["saes"]["t"]["init_from"] = location
        assert pair.build("saes") == ["saes/t"]
        assert torch.allclose(load_sae(pair.store / "saes/t").W_dec, expected)
    hub.commit = "b" * 40
    assert pair.build("saes") == []


def test_streamed_layers_wait_for_their_starts(text_bench):
    text_bench.settings["activations"]["lm"] |= {"cache": False, "layers": "0-1", "sites": {"resid": "transformer.h.*"}}
    first = text_bench.settings["saes"]["s"] | {"rows": 2048}
    text_bench.settings["saes"] = {"t": first | {"init_from": "s", "seed": 1}, "s": first}
    pipeline = text_bench.pipeline()
    assert pipeline.graph["saes/t__layer1"].edges == ("memmaps/lm/resid_1", "saes/s__layer1")
    steps = [[node.name for node in nodes] for key, nodes in pipeline.steps.items() if key.startswith("saes/")]
    assert steps == [["s__layer0", "s__layer1"], ["t__layer0", "t__layer1"]]
    assert "saes/t__layer1" in text_bench.build("saes")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_from": "ss"}, "saes.t.init_from: 'ss' is no SAE.*Did you mean 's'"),
        ({"init_from": "t"}, "t → t is a circle"),
        ({"init_from": "hf://lab"}, "names no model's repository"),
        ({"latents": 32}, "saes.t: `init_from` has 64 latents"),
        ({"standardize": True}, "`init_from` has `standardize: false`"),
        ({"data": "narrow/x"}, "`init_from` has width 32, and the rows 16"),
    ],
)
def test_what_does_not_fit_is_named(pair, changes, message):
    np.save(pair.root / "narrow.npy", tiny.planted_rows(2048, width=16)[0])
    pair.settings["activations"]["narrow"] = {"arrays": {"x": "narrow.npy"}}
    pair.settings["saes"]["s"]["rows"] = 256
    pair.settings["saes"]["t"] |= changes
    with pytest.raises(ConfigError, match=message):
        pair.build("saes")
