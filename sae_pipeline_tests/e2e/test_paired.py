"""Transcoders and crosscoders in the commands and stages that were made for SAEs."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sae_pipeline import build, load_sae, open_features
from sae_pipeline.cli import app
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline_tests.reports.contents import assert_shows_its_sae

DRAWS_PLOTS = True


def with_pairs(bench):
    own = {key: value for key, value in bench.settings["saes"]["s"].items() if key != "data"} | {"rows": 1024}
    ((name, harvest),) = bench.settings["activations"].items()
    block = next(iter(harvest["sites"].values()))[:-1] + "*"
    harvest |= {"layers": "0-1", "sites": {"x": {"module": f"{block}.mlp", "signal": "input"}, "y": f"{block}.mlp"}}
    bench.settings["saes"] = {
        "mlp": own | {"data": f"{name}/x", "target": f"{name}/y", "skip": True},
        "depth": own | {"crosscode": f"{name}/y"},
    }
    return bench


def test_on_pictures_both_get_labels_and_reports(image_bench):
    with_pairs(image_bench).build()
    for name in ("mlp__layer1", "depth"):
        live = [each for each in open_features(image_bench.store / "features" / name) if each.density > 0.05]
        assert live
        assert all(each.label and each.examples[0].image for each in live)
        assert_shows_its_sae(image_bench, name)


@pytest.mark.slow
def test_planned_built_by_dagster_published_and_judged_again(text_bench, hub, monkeypatch):
    estimates = make_plan(with_pairs(text_bench).pipeline()).estimates(measure=True)
    assert all(estimates[f"saes/{name}"].seconds > 0 for name in ("mlp__layer0", "depth"))
    built = build(text_bench.root)
    assert json.loads((built["evals/mlp"] / "metrics.json").read_text())["all_layers"]
    monkeypatch.chdir(text_bench.root)
    for name, folder in (("mlp", "mlp__layer1"), ("depth", "depth")):
        CliRunner().invoke(app, ["publish", name, f"lab/{name}"], catch_exceptions=False)
        ours, theirs = load_sae(built[f"saes/{folder}"]), load_sae(f"hf://lab/{name}/{folder}")
        torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)
    text_bench.settings["saes"]["again"] = {"checkpoint": "hf://lab/depth/depth", "crosscode": "lm/y", "eval_items": 8}
    text_bench.build("evals")
    again, first = (text_bench.manifest(f"evals/{name}")["details"]["metrics"] for name in ("again", "depth"))
    assert again["fvu"] == first["fvu"]
