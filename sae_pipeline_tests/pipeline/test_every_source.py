"""Every pair of source kinds, and each kind of dictionary on each, through to its report."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import webdataset

from sae_pipeline import open_features
from sae_pipeline_tests.models import zoo
from testbed import tiny
from testbed.workbench import Workbench

WIDTH = 12
"""That of a patch of 2 x 2 pixels."""
KINDS = ("text", "streamed", "pooled", "chat", "vision", "pixels", "noised", "prompts", "own", "array", "tars")
IMPORTED = ("array", "tars")
SAE = {"latents": 12, "k": 2, "rows": 256, "eval_items": 2, "eval_rows": 64, "report_rows": 128, "rare_rows": 0}
OWN_MODEL = f"""
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, {WIDTH}, 8, 8), nn.Conv2d({WIDTH}, {WIDTH}, 1))
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A project with a set of each kind, which has the sites `x` and `y`."""
    bench = Workbench(tmp_path_factory.mktemp("sources"))
    root = bench.root
    gpt2, dino = tiny.save_gpt2(root / "gpt2", width=WIDTH), tiny.save_dino(root / "dino", WIDTH)
    with mock.patch.dict(zoo._BLOCKS, block_out_channels=(8, WIDTH)):
        zoo.save_unet(root / "unet")
        zoo.save_text_to_image(root / "sd")
    tiny.write_texts(root / "text", range(8), size=300)
    tiny.write_images(root / "images", range(12))
    (root / "prompts.txt").write_text(tiny.prose(0, 400))
    (root / "chat.json").write_text(json.dumps([{"messages": tiny.conversation(seed)} for seed in range(12)]))
    (root / "own.py").write_text(OWN_MODEL)
    tiny.save_chat_model(root / "chatty", width=WIDTH)
    rows = tiny.planted_rows(512, WIDTH)[0]
    np.save(root / "x.npy", rows)
    np.save(root / "y.npy", np.tanh(rows))
    with (root / "run.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
        for number, part in enumerate(np.split(rows, 16)):
            tar.write({"__key__": str(number), "x.npy": part, "y.npy": np.tanh(part)})
    held_out = {"val_fraction": 0.3}
    blocks = {"sites": {"x": "transformer.h.0", "y": "transformer.h.1"}}
    patches = {"sites": {"x": "patches", "y": {"module": "patches"}}, "patch_size": 2}
    denoiser = {"sites": {"x": "mid_block.resnets.0", "y": "mid_block"}}
    bench.settings = {
        "datasets": {
            "texts": {"kind": "text", "path": "text", "context": 16, "tokenizer": gpt2, **held_out},
            "chats": {"kind": "chat", "path": "chat.json", "context": 64, **held_out},
            "pictures": {"kind": "images", "path": "images", "resolutions": [32, 8], **held_out},
            "lines": {"kind": "prompts", "path": "prompts.txt", **held_out},
        },
        "activations": {
            "text": {"dataset": "texts", "model": gpt2, **blocks},
            "streamed": {"dataset": "texts", "model": gpt2, "cache": False, **blocks},
            "pooled": {"dataset": "texts", "model": gpt2, "positions": "pooled", **blocks},
            "chat": {"dataset": "chats", "model": "chatty", "roles": "assistant", **blocks},
            "vision": {"dataset": "pictures", "model": dino, "sites": {"x": "encoder.layer.0", "y": "encoder.layer.1"}},
            "pixels": {"dataset": "pictures", "model": "pixels", "resolution": 8, **patches},
            "noised": {"dataset": "pictures", "model": "unet", "resolution": 8, **denoiser},
            "prompts": {"dataset": "lines", "model": "sd", "inference_steps": 2} | denoiser,
            "own": {"dataset": "pictures", "model": "own:build", "sites": {"x": "0", "y": "1"}},
            "array": {"arrays": {"x": "x.npy", "y": "y.npy"}, **held_out},
            "tars": {"shards": "run.tar", "sites": {"x": {"member": "x.npy"}, "y": {"member": "y.npy"}}, **held_out},
        },
    }
    bench.build("memmaps")
    return bench


def reported(bench, name, **settings):
    """The features of one more SAE, which is built through to its report."""
    bench.settings["saes"] = {name: settings}
    for stage in ("saes", "evals", "reports"):
        bench.materialize(f"{stage}/{name}")
    alive = [each for each in open_features(bench.store / f"features/{name}") if each.density]
    assert bench.manifest(f"reports/{name}")["details"]["alive"] == len(alive) > 0
    assert all(each.examples for each in alive)
    return alive


def quick_if(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("one", "other"),
    [quick_if({*pair} <= {"text", "pixels", "array"}, *pair) for pair in itertools.combinations(KINDS, 2)],
)
def test_a_mixture(sources, one, other):
    data = {f"{one}/x": 16, f"{other}/x": 16}
    alive = reported(sources, f"{one}_{other}", data=data, standardize=True, **SAE)
    assert any(each.label for each in alive) == (one not in IMPORTED)


@pytest.mark.parametrize("dictionary", ["sae", "transcoder", "crosscoder", "checkpoint"])
@pytest.mark.parametrize("kind", [quick_if(kind == "pixels", kind) for kind in KINDS])
def test_a_dictionary(sources, kind, dictionary):
    settings = {
        "sae": {"data": f"{kind}/x", **SAE},
        "transcoder": {"data": f"{kind}/x", "target": f"{kind}/y", "skip": kind == "text", **SAE},
        "crosscoder": {"crosscode": [f"{kind}/x", f"{kind}/y"], **SAE},
        "checkpoint": {"data": f"{kind}/x", "checkpoint": f"artifacts/saes/{kind}_sae", "eval_items": 2},
    }
    if dictionary == "checkpoint":
        reported(sources, f"{kind}_sae", **settings["sae"])
    alive = reported(sources, f"{kind}_{dictionary}", **settings[dictionary])
    assert any(each.label for each in alive) == (kind not in IMPORTED)
