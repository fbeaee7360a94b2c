import pytest
import torch

from sae_pipeline.kernels import choice, cpu_screen
from sae_pipeline.kernels.ops import Codes
from sae_pipeline.kernels.portable import Portable
from sae_pipeline.training import step
from sae_pipeline_tests import tiny
from sae_pipeline_tests.training.trainers import make_trainer, run

pytestmark = pytest.mark.skipif(not cpu_screen.can_screen(), reason="needs an x86 processor")


@pytest.mark.parametrize(("rule", "amount"), [("top_k", 1), ("top_k", 16), ("batch_top_k", 8000), ("positive", None)])
def test_values_are_exact_and_hardly_an_entry_is_missed(rule, amount, monkeypatch):
    monkeypatch.setattr(cpu_screen, "_LATENTS", 700)
    torch.manual_seed(0)
    x, weight = torch.randn(531, 101) * (0.5 + torch.rand(531, 1)), torch.randn(1531, 101) * torch.rand(1531, 1)
    x[:, 0] *= 8
    x[7], weight[3], bias = 0, 0, torch.randn(1531) - 9
    found, exact = (
        Codes(*getattr(each, rule)(x, weight, bias, amount)).relu().dense()
        for each in (cpu_screen.Screened(), Portable())
    )
    torch.testing.assert_close(found[found > 0], (x @ weight.T + bias)[found > 0], rtol=1e-4, atol=1e-4)
    assert ((found > 0) != (exact > 0)).sum() <= 1e-3 * (exact > 0).sum()


def test_auto_screens_and_trains_as_float32_does_and_resumes_exactly(monkeypatch):
    monkeypatch.setattr(choice, "_SMALLEST_TO_SCREEN", 0)
    monkeypatch.setattr(step, "has_native_bfloat16", lambda device: False)
    rows = torch.from_numpy(tiny.planted_rows(8192, features=512, active=8)[0])
    plain, screened, first, resumed = (
        make_trainer(rows, 40, latents=512, k=8, precision=precision) for precision in ("float32", *["auto"] * 3)
    )
    assert ("8-bit" in plain.kernels, "8-bit" in screened.kernels) == (False, True)
    resumed.restore(run(first, rows, 15).state(), 15)
    torch.testing.assert_close(run(resumed, rows, 25).state(), run(screened, rows).state(), rtol=0, atol=0)
    assert screened.metrics()["fvu"] == pytest.approx(run(plain, rows).metrics()["fvu"], rel=0.005)
