import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from testbed import tiny

os.environ |= {"DAGSTER_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
for inherited in ("SAE_PROJECT", "DAGSTER_HOME"):
    os.environ.pop(inherited, None)
os.environ["SAE_DEVICE"] = "cpu"
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # it must be set before anything imports Triton


@pytest.fixture(scope="session")
def data_dir():
    """Public test data: the folders books, pngsuite and exif."""
    if not os.environ.get("SAE_TEST_DATA"):
        pytest.skip("SAE_TEST_DATA is not set")
    return Path(os.environ["SAE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def peers_python():
    """The interpreter that has SAELens and sparsify."""
    path = Path(__file__).parents[1] / ".venv-peers" / "bin" / "python"
    if not path.exists():
        pytest.skip("run `make peers`")
    return path


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """The folder of a tiny GPT-2 with its tokenizer. Do not change it."""
    return tiny.save_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    return tiny.save_dino(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="session", autouse=True)
def siglip(tmp_path_factory):
    """A tiny one takes the default's place, which is a large download."""
    folder = tiny.save_siglip(tmp_path_factory.mktemp("siglip"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sae_pipeline.config.labels.DEFAULT_CLIP", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def embedder(tmp_path_factory):
    folder = tiny.save_embedder(tmp_path_factory.mktemp("embedder"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sae_pipeline.config.labels.DEFAULT_EMBEDDER", str(folder))
        yield folder


@pytest.fixture(scope="module", autouse=True)
def blank_plots(request):
    """Drawing them takes as long as a small training, so only modules that set `DRAWS_PLOTS` do."""

    def draw_blank(*arguments):
        Image.new("1", (1, 1)).save(arguments[-1])

    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "DRAWS_PLOTS", False) and find_spec("matplotlib"):
            patch.setattr("sae_pipeline.web.pictures.draw_curves", draw_blank)
            patch.setattr("sae_pipeline.web.pictures.draw_preview", draw_blank)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """A flush only matters when the power fails. What a killed process wrote is kept without one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def pytest_collection_finish():
    # Or each full garbage collection would walk through all of torch, transformers and Dagster.
    gc.collect()
    gc.freeze()


@pytest.fixture
def bench(tmp_path):
    from testbed.workbench import Workbench

    return Workbench(tmp_path / "project")


@pytest.fixture
def text_bench(bench, gpt2):
    """Twelve small text files through the tiny GPT-2 to the SAE `s`."""
    tiny.write_texts(bench.root / "text", range(12))
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "tokenizer": gpt2, "context": 32, "val_fraction": 0.25}},
        "activations": {"lm": {"dataset": "text", "model": gpt2, "sites": {"resid": "transformer.h.1"}}},
        "saes": {"s": {"data": "lm/resid", "latents": 64, "k": 4, "rows": 8192, "batch_size": 128, "eval_items": 8}},
    }
    return bench


@pytest.fixture
def image_bench(bench, dino):
    """Twenty-four pictures with two labels through the tiny DINOv2 to the SAE `s`."""
    tiny.write_images(bench.root / "images", range(24))
    bench.settings = {
        "datasets": {"images": {"kind": "images", "path": "images", "resolutions": [32, 8], "val_fraction": 0.25}},
        "activations": {"vit": {"dataset": "images", "model": dino, "sites": {"late": "encoder.layer.1"}}},
        "saes": {"s": {"data": "vit/late", "latents": 64, "k": 4, "rows": 4096, "batch_size": 64, "eval_items": 4}},
    }
    return bench


@pytest.fixture
def array_bench(bench):
    """Imported rows with planted features, and the SAE `s`."""
    np.save(bench.root / "rows.npy", tiny.planted_rows(8192)[0])
    bench.settings = {
        "activations": {"rows": {"arrays": {"x": "rows.npy"}, "val_fraction": 0.2}},
        "saes": {"s": {"data": "rows/x", "latents": 64, "k": 3, "rows": 128 * 120, "batch_size": 128}},
    }
    return bench


@pytest.fixture
def web(tmp_path, monkeypatch):
    from sae_pipeline.engine.files import remote
    from sae_pipeline_tests.servers import served

    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with served(tmp_path / "served") as server:
        yield server


@pytest.fixture
def hub(web, tmp_path, monkeypatch):
    """`web` as the hub, with an empty cache. Every repository of `lab` holds `web.folder / web.commit`."""
    from huggingface_hub import constants

    from sae_pipeline.engine.hub import pretrained

    template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
    changes = {"ENDPOINT": web.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in changes.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(pretrained, "_hub_answers", lambda period: True)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    (web.folder / web.commit).mkdir()
    return web


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and returns what it printed."""
    from typer.testing import CliRunner

    from sae_pipeline.cli import app

    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
