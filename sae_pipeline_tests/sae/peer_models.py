"""Run by the peers' Python: SAELens uses our checkpoints with nothing but what they state, and opens Gemma Scope's.

It reads `job.json` and `inputs.safetensors`, and writes `peer.safetensors`.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from sae_lens import SAE, ActivationsStore
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from sae_lens.evals import EvalConfig, run_evals
from sae_lens.load_model import load_model
from sae_lens.loading.pretrained_sae_loaders import gemma_2_sae_huggingface_loader
from sae_lens.training.activation_scaler import ActivationScaler
from safetensors.torch import load_file, save_file


def used(sae, ids):
    stated = sae.cfg.metadata
    options = stated.model_from_pretrained_kwargs
    bridge = SAETransformerBridge.boot_transformers(stated.model_name, device="cpu", **options)
    _, cache = bridge.run_with_cache_with_saes(ids, saes=[sae])
    found = {"codes": cache[f"{stated.hook_name}.hook_sae_acts_post"]}
    found["logits"] = bridge.run_with_saes(ids, saes=[sae], exclude_special_tokens=True)
    model = load_model(stated.model_class_name, stated.model_name, "cpu", options)
    data, size = Dataset.from_dict({"input_ids": ids.tolist()}), len(ids)
    store = ActivationsStore.from_sae(model, sae, data, store_batch_size_prompts=size, disable_concat_sequences=True)
    config = EvalConfig(batch_size_prompts=size, n_eval_reconstruction_batches=1, compute_ce_loss=True)
    losses = run_evals(sae, store, model, ActivationScaler(), config)[0]["model_performance_preservation"]
    return found | {"ce": torch.tensor([losses["ce_loss_without_sae"], losses["ce_loss_with_sae"]])}


def main(root):
    job, inputs, found = json.loads((root / "job.json").read_text()), load_file(root / "inputs.safetensors"), {}
    for name, location in job.get("saes", {}).items():
        sae = SAE.from_pretrained(*location) if isinstance(location, list) else SAE.load_from_disk(location)
        found |= {f"{name} {key}": value for key, value in used(sae, inputs[name]).items()}
    for family, hooks in job.get("hooks", {}).items():
        _, cache = SAETransformerBridge.boot_transformers(str(root / family), device="cpu").run_with_cache(
            inputs["ids"]
        )
        found |= {f"{family} {hook}": cache[hook].flatten(2) for hook in hooks}
    for folder in job.get("gemma_scope", ()):
        sae = SAE.from_pretrained("lab/gemma-scope-2b-pt-res", folder, converter=gemma_2_sae_huggingface_loader)
        found |= {f"{folder} codes": sae.encode(inputs["x"]), f"{folder} reconstruction": sae(inputs["x"])}
    save_file({name: tensor.clone().contiguous() for name, tensor in found.items()}, root / "peer.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
