import pytest

from testbed import tiny
from testbed.workbench import Workbench

SAE = {"data": "lm/x", "target": "lm/y", "skip": True, "architecture": "batchtopk", "latents": 48, "k": 4}
SAE |= {"rows": 8192, "batch_size": 128, "eval_items": 4}


def set_up_mlps(bench, model, **saes):
    tiny.write_texts(bench.root / "text", range(10))
    sites = {"x": {"module": "transformer.h.*.mlp", "signal": "input"}, "y": "transformer.h.*.mlp"}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "context": 32, "val_fraction": 0.2}},
        "activations": {"lm": {"dataset": "text", "model": model, "sites": sites, "layers": "0-2"}},
        "saes": {name: SAE | keys for name, keys in saes.items()},
    }
    return bench


@pytest.fixture(scope="session")
def built(tmp_path_factory, gpt2):
    """The set `mlp` and the cross-layer `clt`, with a circuit on each."""
    bench = set_up_mlps(Workbench(tmp_path_factory.mktemp("circuits")), gpt2, mlp={}, clt={"cross_layer": True})
    bench.settings["circuits"] = {
        "one": {"transcoders": "clt", "prompt": "kalo mine suta <b>rivo"},
        "both": {"transcoders": "mlp", "prompts": ["kalo mine", "suta kalo mine"], "target": "a"},
    }
    bench.build("circuits")
    return bench
