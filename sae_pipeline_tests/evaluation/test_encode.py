import numpy as np
import pytest
import torch
from scipy import sparse
from typer.testing import CliRunner

from sae_pipeline import load_sae
from sae_pipeline.analysis.evaluation import coding
from sae_pipeline.cli import app
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.activations.references import stored
from testbed import tiny


def encode(*arguments):
    return CliRunner().invoke(app, ["encode", *map(str, arguments)], catch_exceptions=False).stdout.split()


@pytest.mark.parametrize(("order", "standardize"), [("C", False), ("F", True)])
@torch.no_grad()
def test_an_imported_array_is_encoded_in_its_own_order(bench, monkeypatch, order, standardize):
    monkeypatch.setattr(coding, "_CHUNK_CODES", 1)
    x = tiny.planted_rows(700)[0]
    x[600:] = x[:100]
    np.save(bench.root / "x.npy", np.array(x, order=order))
    bench.settings = {
        "activations": {"x": {"arrays": {"a": "x.npy"}, "val_fraction": 0.3}},
        "saes": {"s": {"data": "x/a", "latents": 48, "k": 3, "rows": 512, "standardize": standardize}},
    }
    with torch.enable_grad():
        bench.build("saes")
    inputs = bench.store / "saes/s", bench.store / "memmaps/x/a", bench.root / "out/codes.v1"
    sae, x = load_sae(inputs[0]), torch.from_numpy(x)

    (path,) = encode(*inputs)
    np.testing.assert_allclose(sparse.load_npz(path).toarray(), sae.encode(x), atol=1e-4)
    codes, outputs = encode(*inputs, "--format", "msae")
    assert codes.endswith("codes.v1_repr_700_48.npy")
    assert outputs.endswith("codes.v1_output_700_32.npy")
    np.testing.assert_allclose(np.fromfile(codes, np.float32).reshape(700, 48), sae.encode(x), atol=1e-4)
    np.testing.assert_allclose(np.fromfile(outputs, np.float32).reshape(700, 32), sae(x), atol=1e-4)


@pytest.mark.parametrize("split", ["val", "all"])
@torch.no_grad()
def test_harvested_rows_line_up_with_the_reader(built, tmp_path, split):
    (path,) = encode(built.store / "saes/diff", built.store / "memmaps/lm/diff", tmp_path / "x.npz", "--split", split)
    wanted = load_sae(built.store / "saes/diff").encode(stored(built, "lm/diff", split)[:])
    np.testing.assert_allclose(sparse.load_npz(path).toarray(), wanted, atol=1e-4)


def test_rows_of_another_width_leave_no_file(built, bench):
    np.save(bench.root / "x.npy", tiny.planted_rows(50, 8)[0])
    bench.settings = {"activations": {"x": {"arrays": {"a": "x.npy"}}}}
    bench.build()
    with pytest.raises(ConfigError, match="takes rows of width 32"):
        encode(built.store / "saes/diff", bench.store / "memmaps/x/a", bench.root / "out/x", "--format", "msae")
    assert not list((bench.root / "out").glob("*"))
