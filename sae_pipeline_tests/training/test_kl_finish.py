"""The finish on the model's KL."""

import pytest
import torch
import transformers

from sae_pipeline import load_sae, open_activations, open_dataset
from sae_pipeline.analysis.evaluation import kl_finish
from sae_pipeline.errors import ConfigError


@torch.no_grad()
def plain_kl(bench, gpt2, sae):
    """On the held-out windows, with a hook of this test's own."""
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2)
    total = 0.0
    for ids in open_dataset(bench.store / "datasets/text", "val"):
        truth = model(ids[None]).logits.double().log_softmax(-1)
        splice = lambda _, __, out: torch.cat([out[:, :1], sae(out[:, 1:])], 1)  # noqa: E731
        with model.transformer.h[1].register_forward_hook(splice):
            total += float((truth.exp() * (truth - model(ids[None]).logits.double().log_softmax(-1))).sum())
    return total


@pytest.mark.parametrize(
    "settings", [{}, {"architecture": "gated"}, {"architecture": "batchtopk", "standardize": True}]
)
def test_it_lowers_the_kl_and_leaves_the_codes(text_bench, gpt2, settings):
    saes = text_bench.settings["saes"]
    saes["s"] |= settings
    saes["finished"] = saes["s"] | {"kl_tokens": 16384}
    text_bench.build("saes")
    plain, finished = (load_sae(text_bench.store / "saes" / name) for name in saes)
    rows = open_activations(text_bench.store / "memmaps/lm/resid", "val")[:]
    torch.testing.assert_close(finished.encode(rows), plain.encode(rows), atol=1e-4, rtol=1e-3)
    record = finished.metadata["kl_finish"]
    ratio = plain_kl(text_bench, gpt2, finished) / plain_kl(text_bench, gpt2, plain)
    assert ratio < 0.98
    assert ratio == pytest.approx(record["kl_after"] / record["kl_before"], abs=0.03)
    assert text_bench.build("saes") == []


def test_a_finish_that_does_harm_is_not_used(text_bench, monkeypatch):
    monkeypatch.setattr(kl_finish, "_MAP_RATE", 300)
    saes = text_bench.settings["saes"]
    saes["finished"] = saes["s"] | {"kl_tokens": 1024}
    text_bench.build("saes")
    torch.testing.assert_close(*(load_sae(text_bench.store / "saes" / name).state_dict() for name in saes))
    assert "so it was not used" in text_bench.manifest("saes/finished")["warnings"][0]


@pytest.mark.parametrize("project", ["array_bench", "image_bench"])
def test_rows_of_no_language_model_are_refused_before_any_training(project, request):
    bench = request.getfixturevalue(project)
    bench.settings["saes"]["s"]["kl_tokens"] = 1024
    with pytest.raises(ConfigError, match=r"saes\.s\.kl_tokens: .* does not come from the tokens"):
        bench.build("saes")
    assert not list(bench.store.glob(".work/saes/s/run-*"))
