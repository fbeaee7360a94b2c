import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sae_pipeline import load_sae, open_activations, open_dataset
from testbed import tiny

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_camera_poses(capsys):
    example = runpy.run_path(str(EXAMPLES / "camera_poses.py"))
    example["main"]()
    assert "10 batches" in capsys.readouterr().out
    for batch in example["make_loader"]():
        assert batch.masks["rotation"].tolist() == (~batch.masks["category"]).tolist() == [True] * 6 + [False] * 2
        azimuth = batch["azimuth"][6:, None]
        torch.testing.assert_close(batch["pose"][6:], torch.cat([azimuth.sin(), azimuth.cos(), torch.zeros(2, 5)], 1))
        sin, cos, up, level, radius = batch["pose"][:6, :5].T
        torch.testing.assert_close(batch["translation"][:6].T, radius * torch.stack([sin * level, up, cos * level]))


def test_upscaler(tmp_path, monkeypatch, capsys):
    tiny.write_images(tmp_path / "photos", range(40))
    monkeypatch.syspath_prepend(EXAMPLES)
    example, out = runpy.run_path(str(EXAMPLES / "upscaler.py")), tmp_path / "out"
    example["main"]([str(tmp_path / "photos"), "--out", str(out), "--steps", "20", "--rows", "20000"])
    before, after = map(float, re.search(r"(\S+) before training, (\S+) after", capsys.readouterr().out).groups())
    assert after < before / 2

    model = example["Upscaler"]()
    model.load_state_dict(load_file(out / "upscaler.safetensors"))
    pixels = open_dataset(out / "artifacts/datasets/photos", "val")[0][8].flatten(1).T[None] / 255
    rows = open_activations(out / "artifacts/memmaps/upscaler/first", "val")[:64]
    assert (rows - model.blocks[0](model.stem(pixels) + model.places)[0]).norm() < 0.02 * rows.norm()
    assert (load_sae(out / "artifacts/saes/features")(rows) - rows).norm() < (rows - rows.mean(0)).norm()


@pytest.mark.slow
def test_the_tour_of_a_chat_model(bench, data_dir, monkeypatch, capsys):
    book = (data_dir / "books/moby-dick.txt").read_text()
    (bench.root / "whales.txt").write_text(book[book.index("Cetology", 30_000) :][:50_000])
    harvest = {"dataset": "text", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "sites": {"x": "layers.8"}}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "whales.txt", "context": 64}},
        "activations": {"lm": harvest | {"precision": "float32"}},
        "saes": {"s": {"data": "lm/x", "latents": 1024, "k": 16, "eval_items": 0}},
    }
    bench.build("labels")
    monkeypatch.setattr(sys, "argv", ["chat_tour.py", str(bench.store / "saes/s")])
    tour, output = runpy.run_path(str(EXAMPLES / "chat_tour.py")), capsys.readouterr().out
    assert "whale" in tour["feature"].label
    plain, steered = (re.search(rf"{name}: +(.*)", output)[1] for name in ("Plain", "Steered"))
    assert plain != steered
    probe, arguments = tour["probe"], (tour["prompt"], " him")
    estimated, measured = (probe.attribute(*arguments, versus=" her", exact=count) for count in (0, 48))
    largest = estimated.abs().flatten().topk(48).indices
    assert torch.corrcoef(torch.stack([each.flatten()[largest] for each in (estimated, measured)]))[0, 1] > 0.8
