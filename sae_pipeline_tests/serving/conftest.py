import pytest

from testbed import tiny
from testbed.served import served
from testbed.workbench import Workbench

_SAE = {"latents": 64, "k": 4, "rows": 4096, "batch_size": 128, "eval_items": 4}


@pytest.fixture(scope="module")
def project(tmp_path_factory, dino):
    """Reports of `s` on a chat model and of `v` on pictures."""
    bench = Workbench(tmp_path_factory.mktemp("served"))
    tiny.save_chat_model(bench.root / "lm", width=32)
    tiny.write_texts(bench.root / "text", range(8))
    tiny.write_images(bench.root / "images", range(16))
    bench.settings = {
        "datasets": {
            "text": {"kind": "text", "path": "text", "context": 32},
            "images": {"kind": "images", "path": "images", "resolutions": [32]},
        },
        "activations": {
            "lm": {"dataset": "text", "model": "lm", "sites": {"resid": "transformer.h.0"}},
            "vit": {"dataset": "images", "model": dino, "sites": {"late": "encoder.layer.1"}},
        },
        "saes": {"s": {"data": "lm/resid", **_SAE}, "v": {"data": "vit/late", **_SAE}},
    }
    bench.build()
    return bench


@pytest.fixture(scope="module")
def server(project):
    with served(project.file) as running:
        yield running
