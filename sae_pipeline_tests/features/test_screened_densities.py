"""The densities that a new version records, which a large dictionary finds by screening."""

import numpy as np
import pyarrow.parquet
import pytest
import torch

from sae_pipeline import load_sae, open_activations
from sae_pipeline.kernels import choice


@pytest.mark.parametrize("architecture", ["topk", "matryoshka"])
def test_they_are_those_of_the_plain_encoder(array_bench, monkeypatch, architecture):
    monkeypatch.setattr(choice, "_SMALLEST_TO_SCREEN", 1)
    array_bench.settings["saes"]["s"] |= {"architecture": architecture, "latents": 256}
    array_bench.build("saes")
    rows = torch.cat([open_activations(array_bench.store / "memmaps/rows/x", split)[:] for split in ("train", "val")])
    wanted = (load_sae(array_bench.store / "saes/s").encode(rows) != 0).double().mean(0)
    recorded = pyarrow.parquet.read_table(array_bench.store / "saes/s/latents.parquet")["density"]
    np.testing.assert_allclose(recorded, wanted, atol=3 / len(rows))
