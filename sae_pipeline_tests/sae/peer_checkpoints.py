"""Run by the peers' Python: loads our checkpoints with their loaders, and saves some of theirs.

Each folder gets `peer.safetensors` with the peer's codes and reconstruction of `x.safetensors`, or `refused.txt`.
"""

import sys
from pathlib import Path

import sae_lens
import sparsify
import torch
from safetensors.torch import load_file, save_file


def randomized(module):
    for name, parameter in module.named_parameters():
        parameter.data = 0.3 * (torch.rand_like if name == "threshold" else torch.randn_like)(parameter)
    return module


def outputs(folder, x):
    if (folder / "sae.safetensors").exists():
        coder = sparsify.SparseCoder.load_from_disk(folder)
        out = coder(x)
        codes = torch.zeros(len(x), coder.num_latents).scatter(1, out.latent_indices, out.latent_acts)
        return {"codes": codes, "reconstruction": out.sae_out}
    sae = sae_lens.SAE.load_from_disk(folder)
    (folder / "hook.txt").write_text(str(sae.cfg.metadata.hook_name))
    return {"codes": sae.encode(x), "reconstruction": sae(x)}


def main(root):
    x = load_file(root / "x.safetensors")["x"]
    torch.manual_seed(0)
    for name, kind, options in (
        ("standard", "Standard", {"apply_b_dec_to_input": False}),
        ("topk", "TopK", {"k": 5}),
        ("rescaled", "TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
        ("jumprelu", "JumpReLU", {}),
        ("gated", "Gated", {}),
    ):
        config = getattr(sae_lens, f"{kind}SAEConfig")(x.shape[1], 48, **options)
        randomized(getattr(sae_lens, f"{kind}SAE")(config)).save_model(root / f"theirs_{name}")
    coder = sparsify.SparseCoder(x.shape[1], sparsify.SparseCoderConfig(num_latents=48, k=5))
    randomized(coder).save_to_disk(root / "theirs_sparsify")
    for folder in filter(Path.is_dir, root.iterdir()):
        try:
            save_file(outputs(folder, x), folder / "peer.safetensors")
        except Exception as error:
            (folder / "refused.txt").write_text(repr(error))


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
