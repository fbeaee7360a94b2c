import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from testbed import tiny
from testbed.workbench import Workbench

_SAE = {"latents": 64, "k": 4, "rows": 2048, "batch_size": 64, "eval_items": 1000}


@pytest.fixture(scope="package")
def gpt2(tmp_path_factory):
    """One that has learned a text, since ablating a random model's site lowers its cross-entropy."""
    folder = tiny.save_gpt2(tmp_path_factory.mktemp("trained-gpt2"))
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor(tokenizer("".join(tiny.prose(seed, 600) for seed in range(12)))["input_ids"])
    windows, optimizer = ids.unfold(0, 31, 3), torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(windows), (100, 32), generator=torch.Generator().manual_seed(0)):
        inputs = torch.nn.functional.pad(windows[batch], (1, 0))
        optimizer.zero_grad()
        model(inputs, labels=inputs).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def built(tmp_path_factory, gpt2, dino):
    """Evaluated SAEs on a language model's three signals, a vision model and a mixture. Do not change it."""
    bench = Workbench(tmp_path_factory.mktemp("evaluated"))
    tiny.write_texts(bench.root / "text", range(12), size=600)
    tiny.write_images(bench.root / "images", range(32))

    def sites(module):
        return {signal: {"module": module, "signal": signal} for signal in ("output", "input", "diff")}

    bench.settings = {
        "datasets": {
            "text": {"kind": "text", "path": "text", "tokenizer": gpt2, "context": 32, "val_fraction": 0.25},
            "images": {"kind": "images", "path": "images", "resolutions": [32], "val_fraction": 0.25},
        },
        "activations": {
            "lm": {"dataset": "text", "model": gpt2, "sites": sites("transformer.h.1")},
            "vit": {"dataset": "images", "model": dino, "sites": sites("encoder.layer.0")},
        },
        "saes": {
            **{signal: {"data": f"lm/{signal}", **_SAE} for signal in sites("")},
            "vision": {"data": "vit/output", **_SAE},
            "mixed": {"data": {"lm/output": 48, "vit/output": 16}, **_SAE},
        },
    }
    bench.build("evals")
    return bench
