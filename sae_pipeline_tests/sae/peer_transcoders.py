"""Run by the peers' Python: uses our transcoders, and saves some of theirs.

Each folder gets `peer.safetensors` with the peer's codes and prediction for `x`, and with `logits` for `ids` where
SAELens finds its hooks; or else `refused.txt`.
"""

import sys
from pathlib import Path

import sae_lens
import sparsify
import torch
from peer_checkpoints import outputs, randomized
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from safetensors.torch import load_file, save_file


def main(root):
    inputs, width = load_file(root / "inputs.safetensors"), 32
    torch.manual_seed(0)
    for kind in ("", "Skip", "JumpReLU", "JumpReLUSkip"):
        config = getattr(sae_lens, f"{kind}TranscoderConfig")(width, 48, d_out=20, apply_b_dec_to_input=False)
        randomized(getattr(sae_lens, f"{kind}Transcoder")(config)).save_model(root / f"theirs_{kind}")
    for skip in (False, True):
        config = sparsify.SparseCoderConfig(num_latents=48, k=5, transcode=True, skip_connection=skip)
        randomized(sparsify.SparseCoder(width, config)).save_to_disk(root / f"theirs_sparsify_{skip}")
    for folder in filter(Path.is_dir, root.iterdir()):
        try:
            found = outputs(folder, inputs["x"])
            if (folder / "hook.txt").exists() and (folder / "hook.txt").read_text().startswith("blocks"):
                sae = sae_lens.SAE.load_from_disk(folder)
                bridge = SAETransformerBridge.boot_transformers(sae.cfg.metadata.model_name, device="cpu")
                found["logits"] = bridge.run_with_saes(inputs["ids"], saes=[sae]).clone()
            save_file(found, folder / "peer.safetensors")
        except Exception as error:
            (folder / "refused.txt").write_text(repr(error))


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
