"""Our transcoders in the real SAELens and sparsify, and theirs here."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sae_pipeline import load_sae, open_activations
from sae_pipeline.analysis.exports.checkpoints import export_checkpoint
from testbed import tiny
from testbed.workbench import Workbench

pytestmark = pytest.mark.slow
FOR_SAELENS = [f"{name}_{skip}" for name in ("relu", "batchtopk", "jumprelu") for skip in (False, True)]
FOR_SPARSIFY = ["topk_False", "topk_True"]
THEIRS = [f"theirs_{kind}" for kind in ("", "Skip", "JumpReLU", "JumpReLUSkip", "sparsify_False", "sparsify_True")]
IDS = torch.arange(12)[None] * 7


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory, gpt2, peers_python):
    bench, root = Workbench(tmp_path_factory.mktemp("project")), tmp_path_factory.mktemp("checkpoints")
    tiny.write_texts(bench.root / "text", range(4))
    shared = {"data": "lm/x", "target": "lm/y", "latents": 64, "k": 4, "rows": 2048}
    sites = {"x": {"module": "h.1.mlp", "signal": "input"}, "y": "h.1.mlp"}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "context": 32}},
        "activations": {"lm": {"dataset": "text", "model": gpt2, "sites": sites}},
        "saes": {
            name: shared | {"architecture": name.split("_")[0], "skip": name.endswith("True")}
            for name in (*FOR_SAELENS, *FOR_SPARSIFY)
        },
    }
    bench.build("saes")
    for name in bench.settings["saes"]:
        export_checkpoint(
            load_sae(bench.store / "saes" / name), root / name, "saelens" if name in FOR_SAELENS else "sparsify"
        )
    assert "cannot load it" in export_checkpoint(
        load_sae(bench.store / "saes/topk_True"), root / "foreign_to_it", "saelens"
    )
    x = open_activations(bench.store / "memmaps/lm/x")[:500]
    save_file({"x": x, "ids": IDS}, root / "inputs.safetensors")
    script = Path(__file__).with_name("peer_transcoders.py")
    subprocess.run([peers_python, script, root], env=os.environ | {"SPARSIFY_DISABLE_TRITON": "1"}, check=True)
    return bench, root, x


@pytest.mark.parametrize("name", [*FOR_SAELENS, *FOR_SPARSIFY, *THEIRS])
def test_both_sides_give_the_same_codes_and_predictions(exchanged, name):
    bench, root, x = exchanged
    assert not (root / name / "refused.txt").exists(), (root / name / "refused.txt").read_text()
    sae, peer = (
        load_sae(root / name if name in THEIRS else bench.store / "saes" / name),
        load_file(root / name / "peer.safetensors"),
    )
    found = {"codes": sae.encode(x), "reconstruction": sae(x)}
    if name in FOR_SAELENS:
        with sae.attach() as probe:
            probe.splice(positions=range(IDS.shape[1]))
            found["logits"], peer["logits"] = (each.log_softmax(-1) for each in (probe.run(IDS), peer["logits"]))
    for key, ours in found.items():
        assert (ours - peer[key]).norm() < 1e-4 * peer[key].norm(), key


def test_saelens_refuses_a_topk_transcoder(exchanged):
    assert "sae_pipeline:topk" in (exchanged[1] / "foreign_to_it/refused.txt").read_text()
