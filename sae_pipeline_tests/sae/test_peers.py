"""Checkpoints in the real SAELens and sparsify, and theirs here."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_activations
from sae_pipeline.cli import app
from sae_pipeline.config.architectures import ARCHITECTURES
from testbed import tiny
from testbed.workbench import Workbench

pytestmark = pytest.mark.slow
OURS = {name: {"architecture": name} for name in ARCHITECTURES}
INEXPRESSIBLE = {"capped": {"soft_cap": 5}, "standardized": {"standardize": True}}
THEIRS = [f"theirs_{name}" for name in ("standard", "topk", "rescaled", "jumprelu", "gated", "sparsify")]


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory, gpt2, peers_python):
    bench, root = Workbench(tmp_path_factory.mktemp("project")), tmp_path_factory.mktemp("checkpoints")
    tiny.write_texts(bench.root / "text", range(12))
    shared = {"data": "lm/resid", "latents": 64, "k": 4, "rows": 8192, "eval_items": 0}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "tokenizer": gpt2, "context": 32}},
        "activations": {"lm": {"dataset": "text", "model": gpt2, "sites": {"resid": "transformer.h.1"}}},
        "saes": {name: shared | settings for name, settings in (OURS | INEXPRESSIBLE).items()},
    }
    bench.build("evals")
    for name in bench.settings["saes"]:
        shutil.copytree(bench.store / "saes" / name, root / name)
    exported = CliRunner().invoke(app, ["export", str(root / "topk"), str(root / "exported"), "--format", "sparsify"])
    assert exported.exit_code == 0, exported.output
    x = open_activations(bench.store / "memmaps/lm/resid", "val")[:]
    save_file({"x": x}, root / "x.safetensors")
    script = Path(__file__).with_name("peer_checkpoints.py")
    subprocess.run([peers_python, script, root], env=os.environ | {"SPARSIFY_DISABLE_TRITON": "1"}, check=True)
    return bench, root, x


@pytest.mark.parametrize("name", [*OURS, "exported", *THEIRS])
def test_both_sides_give_the_same_codes_and_reconstructions(exchanged, name):
    _, root, x = exchanged
    assert not (root / name / "refused.txt").exists(), (root / name / "refused.txt").read_text()
    sae, peer = load_sae(root / name.replace("exported", "topk")), load_file(root / name / "peer.safetensors")
    for ours, theirs in ((sae.encode(x), peer["codes"]), (sae(x), peer["reconstruction"])):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", OURS)
def test_our_metrics_agree_with_saelens(exchanged, name):
    bench, root, x = exchanged
    peer, metrics = load_file(root / name / "peer.safetensors"), bench.manifest(f"evals/{name}")["details"]["metrics"]
    fvu = (peer["reconstruction"] - x).square().sum() / (x - x.mean(0)).square().sum()
    assert metrics["fvu"] == pytest.approx(float(fvu), rel=1e-4)
    assert metrics["l0"] == pytest.approx(torch.count_nonzero(peer["codes"]).item() / len(x), rel=1e-3)
    assert (root / name / "hook.txt").read_text() == "blocks.1.hook_resid_post"


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_what_saelens_cannot_express_fails_to_load_there(exchanged, name):
    assert "sae_pipeline:topk" in (exchanged[1] / name / "refused.txt").read_text()
