"""The tests that `test_accelerator.py` runs in a process of their own. Add each new stage or method of a probe here."""

import shutil
from contextlib import nullcontext

import pytest
import torch

from sae_pipeline import load_sae, open_activations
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
