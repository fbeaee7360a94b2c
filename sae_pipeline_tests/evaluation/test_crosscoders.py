"""`sae-pipeline diff`, a crosscoder's metrics, and latent scaling against its formula."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import sparse
from transformers import AutoModelForCausalLM

from sae_pipeline import load_sae, open_activations, open_dataset
from sae_pipeline.analysis.evaluation.coding import Coded
from sae_pipeline.analysis.features.diff import diff_columns, relative_norms
from sae_pipeline.config.loading import load_project
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import new_sae
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.errors import ConfigError
from sae_pipeline.kernels.pattern import Pattern
from sae_pipeline.stages import pipeline_of
from sae_pipeline_tests.evaluation.test_transcoders import command
from testbed import tiny


def nudge(folder, amount, seed):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    weight = model.transformer.h[0].mlp.c_proj.weight
    weight += amount * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    model.save_pretrained(folder)


def diff(root, base, *options):
    small = ["--context", 32, "--latents", 64, "--k", 4, "--out", root / "run"]
    return command("diff", base, root / "tuned", root / "text", *small, *options)


@pytest.fixture(scope="module")
def diffed(tmp_path_factory, gpt2):
    root = tmp_path_factory.mktemp("diff")
    tiny.write_texts(root / "text", range(24), size=500)
    nudge(shutil.copytree(gpt2, root / "tuned"), 0.05, 0)
    return root, diff(root, gpt2)


def test_one_command_gives_metrics_for_each_source(diffed, gpt2):
    root, said = diffed
    store, sites = root / "run/artifacts", ("base/resid", "tuned/resid")
    assert "only in base/resid" in said
    metrics, sae = json.loads((store / "evals/diff/metrics.json").read_text()), load_sae(store / "saes/diff")
    x = torch.stack([open_activations(store / "memmaps" / site, "val")[:] for site in sites], 1)
    errors = (sae(x) - x).square().sum((0, 2)) / (x - x.mean(0)).square().sum((0, 2))
    assert [metrics["sources"][site]["fvu"] for site in sites] == pytest.approx(errors.tolist(), rel=1e-3)
    assert metrics["fvu"] == pytest.approx(float(errors.mean()), rel=0.02)

    base, tuned = (AutoModelForCausalLM.from_pretrained(each).requires_grad_(False) for each in (gpt2, root / "tuned"))
    losses = []
    for ids in (torch.as_tensor(each)[None].long() for each in open_dataset(store / "datasets/data", "val")):
        rows = torch.stack([model(ids, output_hidden_states=True).hidden_states[2] for model in (base, tuned)], -2)
        spliced = torch.cat([rows[:, :1], sae(rows[:, 1:])], 1)[..., 1, :]
        with tuned.transformer.h[1].register_forward_hook(lambda *_, spliced=spliced: spliced):
            losses += torch.nn.functional.cross_entropy(tuned(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    assert metrics["sources"]["tuned/resid"]["ce_spliced"] == pytest.approx(np.mean(losses), abs=1e-4)

    first, second = (store / "memmaps" / site for site in sites)
    command("encode", store / "saes/diff", first, root / "codes", "--beside", second, "--split", "val")
    assert np.allclose(sparse.load_npz(root / "codes.npz").toarray(), sae.encode(x), atol=1e-4)
    with pytest.raises(ConfigError, match="--beside"):
        command("encode", store / "saes/diff", first, root / "codes")


def test_a_checkpoint_that_is_overwritten_is_diffed_as_it_moves(diffed, gpt2):
    root, _ = diffed
    store, steps = root / "run/artifacts", []
    first = load_sae(store / "saes/diff")
    for seed, amount in enumerate((0.002, 0.3), 1):
        nudge(root / "tuned", amount, seed)
        stale = make_plan(pipeline_of(load_project(root / "run"))).reasons  # as the schedule asks
        assert {"shards/tuned", "saes/diff", "reports/diff"} <= stale.keys()
        assert "shards/base" not in stale
        diff(root, gpt2)
        manifest, sae = json.loads((store / "saes/diff/manifest.json").read_text()), load_sae(store / "saes/diff")
        assert (sae.metadata["lineage"]["update"], sae.metadata["lineage"]["model_moved"]) == (seed, True)
        steps.append(manifest["details"]["training"]["steps"])
        if amount < 0.01:
            assert torch.cosine_similarity(first.W_dec, sae.W_dec).min() > 0.9
            assert "retraining_is_better" not in manifest["details"]
    assert steps[0] < first.metadata["step"] / 4
    assert steps[0] < steps[1]


def test_models_of_unlike_widths_write_nothing(tmp_path, gpt2):
    tiny.write_texts(tmp_path / "text", range(2))
    tiny.save_gpt2(tmp_path / "tuned", width=16)
    with pytest.raises(ConfigError, match=r"h.1 has width 32 in .*, and 16 in"):
        diff(tmp_path, gpt2)
    assert not (tmp_path / "run").exists()


def test_relative_norms():
    found = relative_norms(torch.tensor([[1.0, 0], [2, 2], [1, 4], [0, 0]]))
    assert found.tolist() == [[1, 0], [0.5, 0.5], [0.125, 0.875], [0.5, 0.5]]
    assert relative_norms(torch.tensor([[1.0, 4, 2]])).tolist() == [[0.125, 0.75, 0.25]]


def test_latent_scaling_refutes_a_feature_that_the_other_source_has_too():
    """Latents 0 to 2 decode only into b. Source a lacks the first, has the second by latent 3, and loses the third."""
    sae, random = (
        new_sae(BUILT_IN["relu"], Wiring.crosscoder((8, 8)), Training(latents=4, k=1)),
        torch.Generator().manual_seed(0),
    )
    sae.requires_grad_(False).source_scales[1] = 0.1
    decoder, planted = sae.W_dec.view(4, 2, 8), torch.eye(8)[:3]
    decoder[:3, 1], decoder[3, 0] = 10 * planted, planted[1]
    decoder += 0.005 * torch.randn(decoder.shape, generator=random)
    codes = (torch.rand(4000, 3, generator=random) < 0.1) * (1 + torch.rand(4000, 3, generator=random))
    x = torch.stack([codes[:, 1:] @ planted[1:], 10 * codes @ planted], 1) + 0.01 * torch.randn(
        4000, 2, 8, generator=random
    )
    codes, mean = torch.cat([codes, codes[:, 1:2]], 1), x.mean(0)
    batches = [
        Coded(
            0,
            rows.flatten(1),
            rows.flatten(1),
            Pattern.of_entries(*own.nonzero().T.contiguous(), len(own), 4),
            own[own != 0],
        )
        for rows, own in zip(x.split(1500), codes.split(1500), strict=True)
    ]
    found = diff_columns(sae, ["a", "b"], mean.flatten(), batches)
    assert found["owner"].to_pylist() == ["b", None, None, None]

    scales = np.array([[1], [0.1]])
    f, weights, rows = codes.double().numpy(), decoder.double().numpy() * scales, (x - mean).double().numpy() * scales
    rebuilt = np.einsum("nl,lsd->nsd", f, weights) - mean.numpy() * scales
    for at in range(3):
        without = rows - rebuilt + f[:, at, None, None] * weights[at]
        for column, t in (("reconstruction_ratio", rebuilt), ("error_ratio", without)):
            beta = f[:, at] @ (t @ weights[at, 1]) / (np.square(weights[at, 1]).sum() * np.square(f[:, at]).sum())
            assert found[column][at].as_py() == pytest.approx(beta[0] / beta[1], abs=1e-4)
