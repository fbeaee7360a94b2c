import json

import pytest
import torch

from sae_pipeline_tests.models import zoo
from testbed import tiny


@pytest.fixture
def study(bench):
    """Sets up the dataset `data`, the set `m` and an SAE on its first site, and returns the set's settings."""
    torch.manual_seed(0)

    def set_up(kind, model, sites, dataset=(), **settings):
        if kind == "text":
            is_whole = settings.get("positions") in ("class", "pooled")
            tiny.write_texts(bench.root / "data", range(24 if is_whole else 8), size=300)
            for file in (bench.root / "data").iterdir() if is_whole else ():  # each fits in one window
                file.write_text(" ".join(file.read_text().split()[: 2 + int(file.stem[-1]) % 3]))
        elif kind == "images":
            tiny.write_images(bench.root / "data", range(12))
        own = {"text": {"tokenizer": model, "context": 16}, "images": {"resolutions": [32]}}.get(kind, {})
        bench.settings = {
            "datasets": {"data": {"kind": kind, "path": "data", "val_fraction": 0.25, **own, **dict(dataset)}},
            "activations": {"m": {"dataset": "data", "model": model, "sites": sites, "dtype": "float32", **settings}},
            "saes": {"s": {"data": f"m/{next(iter(sites))}", **zoo.QUICK_SAE}},
        }
        return bench.settings["activations"]["m"]

    return set_up


@pytest.fixture
def reported(bench):
    """Builds everything, and returns the SAE's metrics."""

    def build():
        bench.build()
        assert bench.manifest("reports/s")["details"]["alive"] > 0
        return json.loads((bench.store / "evals/s/metrics.json").read_text())

    return build
