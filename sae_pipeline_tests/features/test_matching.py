import json

import numpy as np
import pandas as pd
import pytest
import torch

from sae_pipeline import load_sae
from sae_pipeline.analysis.features.matching import STATUSES, match, match_continued
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.kernels import choice
from sae_pipeline.orchestration.metadata import asset_metadata
from testbed import tiny

AXES = torch.eye(12)


def named(matches):
    return [
        (STATUSES[status], int(previous)) for status, previous in zip(matches.status, matches.previous, strict=True)
    ]


def test_each_fate_of_a_retrained_feature():
    new = torch.stack(
        [AXES[0], AXES[2], AXES[3] + 0.3 * AXES[8], AXES[3] + 0.6 * AXES[9], AXES[10], AXES[1] + 1.1 * AXES[11]]
    )
    assert named(match(Directions(3 * AXES[:6]), Directions(new))) == [
        ("kept", 0),
        ("moved", 2),
        ("moved", 3),
        ("split", 3),
        ("born", -1),
        ("born", -1),
    ]
    assert named(match(Directions(torch.eye(3)), Directions(new))) == [("born", -1)] * 6


def test_each_fate_of_a_continued_feature():
    new = torch.stack([AXES[0] + 0.5 * AXES[8], AXES[9], AXES[1], AXES[3]])
    assert named(match_continued(Directions(AXES[:4]), Directions(new), [3])) == [
        ("kept", 0),
        ("reborn", -1),
        ("moved", 1),
        ("reborn", -1),
    ]


def test_screened_products_are_the_plain_ones(monkeypatch):
    monkeypatch.setattr(choice, "_FEWEST_PRODUCTS_TO_SCREEN", 0)
    x, weight = torch.randn((2, 700, 48), generator=torch.Generator().manual_seed(0))
    values, columns = choice.largest_products(x, weight, 9)
    expected = (x.double() @ weight.double().T).topk(9)
    assert (columns == expected.indices).float().mean() > 0.995
    assert torch.allclose(values.double(), (x.double() @ weight.double().T).gather(1, columns), atol=1e-4)


def test_a_retrained_sae_is_matched_against_the_one_before(array_bench):
    rows, directions = tiny.planted_rows(8192)
    array_bench.settings["saes"]["s"]["rows"] = 128 * 400
    array_bench.build("saes")
    folder = array_bench.store / "saes/s"
    old, before = load_sae(folder), pd.read_parquet(folder / "latents.parquet")
    assert before.id.is_unique
    rows[::4] += 5 * directions[7]
    np.save(array_bench.root / "rows.npy", rows)
    array_bench.build("memmaps")
    outcome = array_bench.materialize("saes/s")
    new, after = load_sae(folder), pd.read_parquet(folder / "latents.parquet")
    cosines = torch.cosine_similarity(new.W_dec[:, None].double(), old.W_dec[None].double(), dim=2).numpy()
    mutual = {a: b for a, b in enumerate(cosines.argmax(1)) if cosines[:, b].argmax() == a and cosines[a, b] >= 0.7}
    assert len(mutual) > 40
    assert {a: b for a, each in enumerate(after.id) for b in np.flatnonzero(before.id == each)} == mutual
    lineage = json.loads((folder / "lineage.json").read_text())
    assert sorted(lineage["lost"]) == sorted(set(range(64)) - set(mutual.values()))
    raised, top = int((new.W_dec @ torch.from_numpy(directions[7])).argmax()), lineage["shifted"][0]
    assert (top["feature"], top["before"]) == (raised, before.density[mutual[raised]])
    assert top["now"] == pytest.approx(0.28, abs=0.05)
    shown = asset_metadata(array_bench.pipeline().graph["saes/s"], folder, outcome)
    assert int(shown["features_kept"]) + int(shown["features_moved"]) == len(mutual)
    assert shown["density_shifted_most"].startswith(f"#{raised}: ")
