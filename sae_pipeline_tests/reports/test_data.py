"""The report's data, and its folders."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_features
from sae_pipeline.cli import app
from sae_pipeline.web.sweep import reappearing_share
from sae_pipeline_tests.reports.contents import data


def test_it_shows_the_features_and_can_be_selected_without_them(text_bench):
    text_bench.settings["saes"]["s"]["latents"] = 100
    text_bench.build("evals")
    text_bench.materialize("reports/s")
    features, shown = (
        open_features(text_bench.store / "features/s"),
        data(text_bench, "features-0") + data(text_bench, "features-1"),
    )
    assert data(text_bench, "summary")["columns"]["density"] == pytest.approx(
        [each.density for each in features], rel=1e-4
    )
    for feature, own in zip(features, shown, strict=True):
        assert (own["label"], own["id"]) == (feature.label, feature.id)
        listed = [example for group in own["groups"] for example in group]
        for example, (context, value, position, positions, shades) in zip(feature.examples, listed, strict=True):
            assert (value, position, positions) == (
                pytest.approx(example.activation, rel=1e-4),
                example.position,
                list(example.activations),
            )
            assert shades == pytest.approx(
                [100 * each / feature.max for each in example.activations.values()], abs=1.01
            )
            assert data(text_bench, f"contexts-{context // 16}")[str(context)]["tokens"] == example.tokens


def test_export_takes_a_name_or_a_folder_and_overwrites_nothing(array_bench, tmp_path):
    array_bench.build()

    def export(given, out, form="site"):
        return CliRunner().invoke(
            app, ["export", str(given), str(tmp_path / out), "--format", form, "-p", str(array_bench.file)]
        )

    for number, given in enumerate(["s", array_bench.store / "reports/s", array_bench.store / "saes/s"]):
        assert export(given, f"new/site{number}").exit_code == 0
        files = [path for path in (tmp_path / f"new/site{number}").rglob("*") if not path.is_dir()]
        assert len(files) == len(array_bench.manifest("reports/s")["files"])
        assert all(not path.is_symlink() and path.stat().st_nlink == 1 for path in files)
    assert "is not an empty folder" in str(export("s", "new/site0").exception)
    assert "Did you mean 's'" in str(export("ss", "other").exception)
    assert export("s", "lens", "saelens").exit_code == 0
    assert load_sae(tmp_path / "lens").latents == 64


def test_a_sweep_is_compared_on_one_page(array_bench):
    array_bench.settings["saes"]["s"]["sweep"] = {"k": [2, 3], "seed": [0, 1]}
    array_bench.build()
    folder = array_bench.store / "reports/s"
    comparison = json.loads((folder / "comparison.json").read_text())
    first, second = (load_sae(array_bench.store / f"saes/s__k3__seed{seed}").W_dec for seed in (0, 1))
    cosines = torch.cosine_similarity(first[:, None], second[None], dim=2)
    expected = ((cosines.amax(0) >= 0.7).float().mean() + (cosines.amax(1) >= 0.7).float().mean()) / 2
    assert comparison["reappearing"]["k 3"] == pytest.approx(expected.item())
    assert reappearing_share(first, first.flip(0)) == 1
    for row in comparison["variants"]:
        assert row["fvu"] == array_bench.manifest(f"evals/{row['name']}")["details"]["metrics"]["fvu"]
        assert f'href="{row["name"]}/index.html"' in (folder / "index.html").read_text()
