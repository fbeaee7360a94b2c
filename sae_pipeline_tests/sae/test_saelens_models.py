"""Our checkpoints and site names in the real SAELens and TransformerLens."""

import json
import os
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_dataset
from sae_pipeline.cli import app
from sae_pipeline.models import hook_names
from sae_pipeline.models.hooks import intercept
from sae_pipeline_tests.sae.foreign_files import tensors, write_gemma_scope
from testbed import tiny

pytestmark = pytest.mark.slow
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def ask(python, root, job, inputs, **environment):
    (root / "job.json").write_text(json.dumps(job, default=str))
    save_file(inputs, root / "inputs.safetensors")
    command = [python, Path(__file__).with_name("peer_models.py"), root]
    subprocess.run(command, env=os.environ | {"HF_DATASETS_OFFLINE": "1"} | environment, check=True)
    return load_file(root / "peer.safetensors")


def close(ours, theirs):
    return (ours - theirs).norm() < 1e-4 * theirs.norm()


def check_use(bench, name, ids, peer):
    probe, metrics = load_sae(bench.store / "saes" / name).attach(dtype=torch.float32), bench.manifest(f"evals/{name}")
    assert close(probe.codes(ids)[:, 1:], peer[f"{name} codes"][:, 1:])
    probe.splice()
    assert close(probe.run(ids).log_softmax(-1), peer[f"{name} logits"].log_softmax(-1))
    ours = [metrics["details"]["metrics"][key] for key in ("ce_clean", "ce_spliced")]
    assert abs(ours[1] - ours[0]) > 0.02
    # SAELens leaves out the loss at each window's BOS, which no splice changes.
    at_bos = -probe.run(ids)[:, 0].log_softmax(-1).gather(1, ids[:, 1:2]).mean().item()
    count = ids.shape[1] - 1
    assert [(count * each - at_bos) / (count - 1) for each in ours] == pytest.approx(
        peer[f"{name} ce"].tolist(), abs=1e-3
    )


def whole_windows(bench, model, count):
    """Gives it text that is so many whole windows of 32 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    (bench.root / "text").mkdir(exist_ok=True)
    words = " ".join(word for word in topics["exceptions"].split() if word.isalpha())
    (bench.root / "text/a.txt").write_text(tokenizer.decode(tokenizer(words)["input_ids"][: 31 * count]))


@pytest.mark.parametrize(
    ("model", "sites"),
    [
        ("openai-community/gpt2", {"resid": "h.2", "mlp": "transformer.h.0.mlp"}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"resid": {"module": "layers.8", "signal": "input"}}),
    ],
)
def test_saelens_uses_ours_unaided(bench, tmp_path, peers_python, model, sites):
    whole_windows(bench, model, 8)
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "context": 32, "val_fraction": 0}},
        "activations": {"lm": {"dataset": "text", "model": model, "sites": sites, "precision": "float32"}},
        "saes": {name: {"data": f"lm/{name}", "latents": 32, "k": 2, "rows": 2048} for name in sites},
    }
    bench.build("evals")
    ids = torch.stack(list(open_dataset(bench.store / "datasets/text")))
    job = {"saes": {name: bench.store / "saes" / name for name in sites}}
    peer = ask(peers_python, tmp_path, job, {name: ids.clone() for name in sites})
    for name in sites:
        check_use(bench, name, ids, peer)


def test_saelens_opens_what_is_published_and_agrees_on_gemma_scope(text_bench, tmp_path, hub, gpt2, peers_python):
    text_bench.build("saes")
    options = ["publish", "s", "lab/saes", "--model", str(gpt2), "-p", str(text_bench.file)]
    CliRunner().invoke(app, options, catch_exceptions=False)
    folders, x = ["layer_1/width_4k/average_l0_9", "embedding/width_4k/average_l0_9"], torch.randn(16, 2304)
    for folder in folders:
        write_gemma_scope(hub.folder / hub.commit / folder, tensors(2304, 4096) | {"threshold": torch.rand(4096)})
    ids = torch.nn.functional.pad(torch.randint(1, 300, (4, 31)), (1, 0))
    job = {"saes": {"s": ["lab/saes", "s"]}, "gemma_scope": folders}
    peer = ask(
        peers_python, tmp_path, job, {"s": ids, "x": x}, HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path / "peer")
    )
    assert close(load_sae(text_bench.store / "saes/s").attach().codes(ids)[:, 1:], peer["s codes"][:, 1:])
    for folder in folders:
        sae = load_sae(f"hf://lab/gemma-scope-2b-pt-res/{folder}")
        assert close(sae.encode(x), peer[f"{folder} codes"])
        assert close(sae(x), peer[f"{folder} reconstruction"])


def tiny_model(family, folder, **changes):
    shape = _SHAPE | {"vocab_size": len(tiny.save_tokenizer(folder)), "num_key_value_heads": 2, "head_dim": 16}
    shape |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2, "rotary_dim": 8}
    shape |= changes
    if family == "gemma3":
        vision = _SHAPE | {"image_size": 32, "patch_size": 8}
        config = transformers.Gemma3Config(text_config=shape, vision_config=vision, mm_tokens_per_image=4)
    else:
        config = transformers.AutoConfig.for_model(family, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * ("norm" in name)
    model.save_pretrained(folder)
    return model


def test_each_family_has_transformer_lens_rows_at_each_hook(tmp_path, peers_python):
    ids, ours, hooks = torch.arange(1, 9)[None], {}, {}
    for family, names in hook_names.FAMILIES.items():
        model, hooks[family] = tiny_model(family, tmp_path / family), list(names.sites(1))
        for hook in hooks[family]:
            site, key = hook_names.site_of(hook, family), f"{family} {hook}"
            assert hook_names.same_rows(hook_names.hook_of(site, family), hook)
            with intercept(model.get_submodule(site.module), site, lambda x, key=key: ours.update({key: x.detach()})):
                model(ids)
    peer = ask(peers_python, tmp_path, {"hooks": hooks}, {"ids": ids})
    assert [key for key in ours if ours[key].shape != peer[key].shape or not close(ours[key], peer[key])] == []
