"""The sites that no module gives as it is, against the arithmetic of each family's block."""

import pytest
import torch
import transformers

from sae_pipeline.config.activations import Site
from sae_pipeline.errors import ConfigError
from sae_pipeline.models import hook_names
from sae_pipeline.models.adapter import find_module
from sae_pipeline.models.hooks import intercept
from sae_pipeline_tests.sae.test_saelens_models import tiny_model

IDS = torch.arange(1, 9)[None]
SHIFT = torch.linspace(-1, 1, 32)


def hooked(model, hook, handler):
    site = hook_names.site_of(f"blocks.1.{hook}", model.config.model_type)
    return intercept(find_module(model, site.module, model.base_model_prefix, "model"), site, handler)


def seen(model, hook):
    rows = []
    with hooked(model, hook, lambda x: rows.append(x.detach().clone())):
        model(IDS)
    return rows[0]


@pytest.mark.parametrize("family", [name for name, each in hook_names.FAMILIES.items() if each.after_attention])
def test_an_edit_between_attention_and_mlp_reaches_the_mlp_and_the_stream(tmp_path, family):
    model = tiny_model(family, tmp_path)
    middle = seen(model, "hook_resid_pre") + seen(model, "hook_attn_out")
    torch.testing.assert_close(seen(model, "hook_resid_mid"), middle)
    results = []
    for hook in ("hook_resid_mid", "hook_attn_out"):  # adding to either is the same
        shift = SHIFT.clone().requires_grad_()
        with hooked(model, hook, lambda x, shift=shift: x + shift):
            logits = model(IDS).logits
        results.append((logits, *torch.autograd.grad(logits[0, -1, 5], shift)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(results[0][0], model(IDS).logits, atol=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_norm_is_read_and_edited_before_its_gain(tmp_path, family):
    model = tiny_model(family, tmp_path)
    norm = model.get_submodule(hook_names.site_of("blocks.1.ln2.hook_normalized", family).module)
    norm.weight.data += 0.3 * torch.randn(32)
    x = seen(model, "hook_resid_mid")
    x = x - x.mean(-1, keepdim=True) * (family == "gpt2")
    expected = x / x.square().mean(-1, keepdim=True).sqrt()
    torch.testing.assert_close(seen(model, "ln2.hook_normalized"), expected, atol=1e-3, rtol=1e-3)
    plain = seen(model, "mlp.hook_in")
    with hooked(model, "ln2.hook_normalized", lambda x: x + SHIFT):
        moved = seen(model, "mlp.hook_in") - plain
    torch.testing.assert_close(moved, (SHIFT * (norm.weight + (family == "gemma2"))).expand_as(moved))


def test_a_norms_signal_follows_an_edit_that_is_hooked_later(gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    edits = [("ln2.hook_normalized", torch.relu), ("hook_resid_mid", lambda x: x + SHIFT)]
    logits = []
    for first, second in (edits, edits[::-1]):
        with hooked(model, *first), hooked(model, *second):
            logits.append(model(IDS).logits)
    torch.testing.assert_close(*logits)


def test_only_a_norm_has_that_signal():
    linear = torch.nn.Linear(4, 4)
    site = Site(module="up", signal="normalized")
    with intercept(linear, site, lambda x: None), pytest.raises(ConfigError, match="up is a Linear"):
        linear(torch.ones(1, 4))


@pytest.mark.parametrize("family", hook_names.BETWEEN_BLOCKS_ONLY)
def test_the_stream_between_blocks_is_the_models_hidden_state(family):
    shape = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 16}
    shape |= {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    if family in ("qwen3_5", "qwen3_5_moe"):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        shape = {"text_config": shape, "vision_config": vision}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **shape)).eval()
    states = model(IDS, output_hidden_states=True).hidden_states
    torch.testing.assert_close((seen(model, "hook_resid_pre"), seen(model, "hook_resid_post")), states[1:3])
