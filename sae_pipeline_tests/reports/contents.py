"""What a built report holds, read without a browser."""

import json

import pytest

from sae_pipeline import open_features


def data(bench, script, name="s"):
    text = (bench.store / f"reports/{name}/data/{script}.js").read_text()
    return json.loads("[" + text.removeprefix("receive(").removesuffix(");\n") + "]")[2]


def assert_shows_its_sae(bench, name):
    """The report has the evaluation's FVU and every feature."""
    fvu = bench.manifest(f"evals/{name}")["details"]["metrics"]["fvu"]
    assert data(bench, "summary", name)["metrics"]["fvu"] == pytest.approx(fvu, rel=1e-3)
    assert 0 < fvu < 1.5
    features = open_features(bench.store / "features" / name)
    assert len(data(bench, "search", name)["features"]) == len(features)
    assert any(feature.density > 0 for feature in features)
