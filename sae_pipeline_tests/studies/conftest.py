import pandas as pd
import pytest

from testbed import tiny

SAE = {"latents": 64, "k": 4, "rows": 32_768, "batch_size": 128, "eval_items": 4, "architecture": "matryoshka"}


@pytest.fixture(scope="session")
def sentence_model(tmp_path_factory):
    """Uncased, and its rows are close to the sum of a text's words."""
    return tiny.as_sentence_embedder(tiny.save_embedder(tmp_path_factory.mktemp("sentences"), layers=1))


def pooled_set(model, dataset="data"):
    return {"dataset": dataset, "model": model, "positions": "pooled", "sites": {"pooled": "encoder.layer.0"}}


def set_up_sheet(bench, model, rows):
    """The rows as `data/a.csv`, through the pooled SAE `s` to the study `q`."""
    (bench.root / "data").mkdir(exist_ok=True)
    pd.DataFrame(rows).to_csv(bench.root / "data/a.csv", index=False)
    bench.settings = {
        "datasets": {"data": {"kind": "text", "path": "data", "context": 32}},
        "activations": {"m": pooled_set(model)},
        "saes": {"s": {"data": "m/pooled", **SAE}},
        "studies": {"q": {"sae": "s", "by": "side"}},
    }
    return bench
