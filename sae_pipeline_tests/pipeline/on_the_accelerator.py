"""The tests that `test_accelerator.py` runs in a process of their own. Add each new stage or method of a probe here."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest
import torch

from sae_pipeline import load_sae, open_activations
from sae_pipeline.dictionary import large_matrices
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline_tests import pretend_accelerator
from sae_pipeline_tests.pretend_accelerator import NAME, counts
from testbed import tiny

ON_IT = Runtime(lease=lambda count: nullcontext([NAME]))
SMALL = {"latents": 32, "k": 4, "rows": 1024, "batch_size": 128, "eval_items": 2, "report_rows": 512}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.double(),
        lambda x: x.numpy(),
        lambda x: torch.ones(2).to(NAME, non_blocking=True),
        lambda x: torch.randn(2, device=NAME, generator=torch.Generator()),
    ],
)
def test_it_refuses_what_real_ones_refuse(mistake):
    x = torch.ones(2, device=NAME)
    assert isinstance(x * torch.tensor(2), pretend_accelerator.OnDevice)
    with pytest.raises((RuntimeError, TypeError)):
        mistake(x)


def build_on_it(bench):
    """Builds everything, and checks that each stage that needs a device computes there."""
    for stage in ("memmaps", "saes", "evals", "features"):
        counts.clear()
        bench.build(stage, ON_IT)
        assert counts["operations"], stage
    bench.build("reports", ON_IT)


def test_text_gives_the_cpus_results(text_bench):
    text_bench.settings["saes"]["s"] |= SMALL
    text_bench.settings["activations"]["lm"]["precision"] = "float32"
    found = []
    for build in (lambda: text_bench.build("evals"), lambda: build_on_it(text_bench)):
        shutil.rmtree(text_bench.store, ignore_errors=True)
        build()
        metrics = text_bench.manifest("evals/s")["details"]["metrics"]
        found.append((open_activations(text_bench.store / "memmaps/lm/resid")[:].float(), metrics))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-3, rtol=1e-2)
    for name in ("fvu", "l0", "ce_clean"):
        assert found[1][1][name] == pytest.approx(found[0][1][name], rel=0.02)

    results = []
    for device in ("cpu", NAME):
        with load_sae(text_bench.store / "saes/s", device).attach() as probe:
            effects = probe.attribute("kalo mine suta", 7)
            probe.steer(3, 2.0)
            results.append([probe.codes("kalo mine suta"), effects, probe.run("kalo mine suta")])
    torch.testing.assert_close(results[1], results[0], check_device=False, atol=1e-4, rtol=1e-4)


def test_every_architecture_streamed_and_then_continued(text_bench):
    text_bench.settings["activations"]["lm"] |= {"cache": False, "sample_rows": 512}
    sweep = {"architecture": ["topk", "batchtopk", "matryoshka", "jumprelu", "relu", "gated"]}
    text_bench.settings["saes"]["s"] |= SMALL | {"sweep": sweep, "on_new_data": "continue"}
    text_bench.build("saes", ON_IT)
    tiny.write_texts(text_bench.root / "text", [20])
    assert len([key for key in text_bench.build("saes", ON_IT) if key.startswith("saes/")]) == 6


def test_a_transcoder_and_a_crosscoder(text_bench):
    mlp = "transformer.h.1.mlp"
    text_bench.settings["activations"]["lm"]["sites"] = {"into": {"module": mlp, "signal": "input"}, "out": mlp}
    text_bench.settings["saes"] = {
        "mapped": SMALL | {"data": "lm/into", "target": "lm/out", "skip": True},
        "crossed": SMALL | {"crosscode": ["lm/into", "lm/out"]},
    }
    build_on_it(text_bench)


def test_pictures(image_bench):
    image_bench.settings["saes"]["s"] |= SMALL
    build_on_it(image_bench)


def test_a_dictionary_that_is_too_large_is_judged_and_described_a_block_at_a_time(text_bench, monkeypatch):
    mlp = "transformer.h.*.mlp"
    sites = {"into": {"module": mlp, "signal": "input"}, "out": mlp}
    text_bench.settings["activations"]["lm"] |= {"layers": [0, 1], "sites": sites, "precision": "float32"}
    own = SMALL | {"latents": 300}
    text_bench.settings["saes"] = {
        "plain": own | {"data": "lm/out_0", "architecture": "batchtopk"},
        "crossed": own | {"crosscode": ["lm/into_1", "lm/out_1"]},
        "clt": own | {"data": "lm/into", "target": "lm/out", "cross_layer": True},
    }
    text_bench.build("features")

    def results(name):
        table = pyarrow.parquet.read_table(text_bench.store / f"features/{name}/features.parquet")
        numbers = [
            column
            for column in ("density", "max", "steers", "relative_norm", "error_ratio")
            if column in table.column_names
        ]
        nearest = [each[0]["feature"] for each in table["neighbours"].to_pylist()]
        promoted = [each[0]["token"] for each in table["promotes"].to_pylist()]
        return (
            text_bench.manifest(f"evals/{name}")["details"]["metrics"],
            table.select(numbers).to_pandas(),
            nearest,
            promoted,
        )

    whole = {name: results(name) for name in text_bench.settings["saes"]}
    # With a room of 10 kB, each is too large.
    text_bench.settings["compute"] = {"device_memory_gb": 1e-5}
    monkeypatch.setattr(large_matrices, "VALUES_PER_BLOCK", 1024)
    monkeypatch.setattr(large_matrices, "_SHARE_OF_MEMORY", 0)
    shapes = set()
    make = pretend_accelerator.OnDevice.__new__
    monkeypatch.setattr(
        pretend_accelerator.OnDevice, "__new__", lambda cls, host: shapes.add(host.shape) or make(cls, host)
    )
    for name, (metrics, table, *lists) in whole.items():
        for stage in ("evals", "features"):
            text_bench.materialize(f"{stage}/{name}", replace(ON_IT, force=True))
        sae = load_sae(text_bench.store / "saes" / name)
        assert len(shapes) > 20
        assert not shapes & {sae.encoder.shape, sae.W_dec.shape}
        found = results(name)
        assert found[0] == pytest.approx(metrics, rel=2e-3, abs=1e-5)
        np.testing.assert_allclose(found[1], table, rtol=2e-3, atol=1e-4)
        assert list(found[2:]) == lists
