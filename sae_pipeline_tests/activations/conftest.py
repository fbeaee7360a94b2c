import shutil

import pytest

from sae_pipeline.activations.harvest import build as harvest
from testbed import tiny


@pytest.fixture
def loads(monkeypatch):
    """The precision of each model that a harvest loads."""
    seen, load = [], harvest.load_adapter
    monkeypatch.setattr(harvest, "load_adapter", lambda *args: seen.append(args[2]) or load(*args))
    return seen


@pytest.fixture
def lm(text_bench):
    """The settings of `text_bench`'s activation set, over shorter files and with no SAE."""
    shutil.rmtree(text_bench.root / "text")
    tiny.write_texts(text_bench.root / "text", range(12), size=400)
    del text_bench.settings["saes"]
    return text_bench.settings["activations"]["lm"]
