import numpy as np
import pytest
import torch

from sae_pipeline.dictionary.training import step
from sae_pipeline.kernels import choice
from sae_pipeline.kernels.cpu import blocks, quantized, screening
from sae_pipeline.kernels.ops import Codes
from sae_pipeline.kernels.portable import Portable
from testbed import tiny
from testbed.trainers import make_trainer, restore, run

USABLE = blocks.usable_instructions()
pytestmark = pytest.mark.skipif(not USABLE, reason="needs AVX2")


def bounds(x, weight, instructions):
    return quantized.upper_bounds(x, weight, instructions, torch.empty((x.height, weight.height), dtype=torch.bfloat16))


def packed_as_integers(packed, height, zero):
    """[rows, dimensions], in an order of dimensions that both matrices share."""
    panels, _, _, rows = packed.words.shape
    words = np.ascontiguousarray(packed.words.transpose(0, 3, 1, 2)).reshape(panels * rows, -1)[:height]
    return words.view(np.uint8 if zero else np.int8).astype(np.int64) - zero


@pytest.mark.parametrize("width", [1, 3, 101, 384, 385, 768, 1283])
@pytest.mark.parametrize("instructions", USABLE, ids=lambda each: each.feature)
def test_sums_never_overflow_even_for_parallel_rows(width, instructions):
    torch.manual_seed(width)
    signs, spike = torch.randn(width).sign(), torch.eye(width)[:2].sum(0)
    # Levels that all round upward make the longest rows that packing can give.
    hard = [signs, torch.ones(width), spike, *(signs * (1 + spike * size) for size in torch.linspace(0, 9, 20))]
    x = torch.cat([torch.stack(hard), torch.randn(8, width), torch.zeros(1, width)])
    weight = torch.cat([x, -x, torch.randn(83, width)])
    packed_x, packed_weight = (
        quantized.pack_inputs(x, instructions),
        quantized.pack_weights(weight, torch.zeros(len(weight)), instructions),
    )
    sums = packed_as_integers(packed_x, len(x), 128) @ packed_as_integers(packed_weight, len(weight), 0).T
    estimate = sums * packed_x.terms[:, 0].reshape(-1, 1)[: len(x)].astype(float)
    estimate *= packed_weight.terms[:, 0].ravel()[: len(weight)]
    lengths = (x.norm(dim=1)[:, None] * weight.norm(dim=1)).numpy()
    assert (abs(estimate - (x.double() @ weight.double().T).numpy()) <= 0.1 * lengths + 1e-20).all()
    packed_x.terms[:, 1:] = 0  # no allowance for error
    tile = bounds(packed_x, packed_weight, instructions)[: len(x)]
    np.testing.assert_allclose(tile[:, : len(weight)].double(), estimate, rtol=2**-8, atol=1e-20)
    assert tile[:, len(weight) :].isneginf().all()


@pytest.mark.parametrize(
    ("rule", "amount"),
    [("top_k", 1), ("top_k", 16), ("top_k", 1531), ("batch_top_k", 8000), ("batch_top_k", 80_000), ("positive", None)],
)
@pytest.mark.parametrize("width", [101, 768])
def test_values_are_exact_and_hardly_an_entry_is_missed(rule, amount, width):
    torch.manual_seed(0)
    x, weight = torch.randn(831, width) * (0.5 + torch.rand(831, 1)), torch.randn(1531, width) * torch.rand(1531, 1)
    x[:, 0] *= 8
    x[7], weight[3], bias = 0, 0, torch.randn(1531) - 9
    found, exact = (
        Codes(*getattr(each, rule)(x, weight, bias, amount)).relu().dense()
        for each in (screening.Screened(USABLE[0]), Portable())
    )
    torch.testing.assert_close(found[found > 0], (x @ weight.T + bias)[found > 0], rtol=1e-4, atol=1e-4)
    assert ((found > 0) != (exact > 0)).sum() <= 1e-3 * (exact > 0).sum()


@pytest.mark.skipif(len(USABLE) < 2, reason="needs AVX-512")
@pytest.mark.parametrize(("rows", "width", "latents"), [(1, 1, 1), (13, 101, 65), (200, 768, 517)])
def test_the_instruction_set_changes_no_bit(rows, width, latents):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, width), torch.randn(latents, width), torch.randn(latents)
    tiles = (
        bounds(quantized.pack_inputs(x, each), quantized.pack_weights(weight, bias, each), each) for each in USABLE
    )
    first, *others = (tile[:rows, :latents] for tile in tiles)
    assert all(torch.equal(first, other) for other in others)


def test_auto_screens_and_trains_as_float32_does_and_resumes_exactly(monkeypatch):
    monkeypatch.setattr(choice, "_SMALLEST_TO_SCREEN", 0)
    monkeypatch.setattr(step, "has_native_bfloat16", lambda device: False)
    rows = torch.from_numpy(tiny.planted_rows(8192, features=512, active=8)[0])
    plain, screened, first, resumed = (
        make_trainer(rows, 40, latents=512, k=8, precision=precision) for precision in ("float32", *["auto"] * 3)
    )
    assert ("8-bit" in plain.kernels, "8-bit" in screened.kernels) == (False, True)
    restore(resumed, run(first, rows, 15))
    torch.testing.assert_close(
        run(resumed, rows, 25).state().tensors, run(screened, rows).state().tensors, rtol=0, atol=0
    )
    assert screened.metrics()["fvu"] == pytest.approx(run(plain, rows).metrics()["fvu"], rel=0.005)
