"""One suite for every back end, against dense float64 arithmetic."""

import os
import subprocess
import sys

import pytest
import torch

from sae_pipeline.kernels import choice
from sae_pipeline.kernels.cpu.backend import Cpu
from sae_pipeline.kernels.cpu.blocks import usable_instructions
from sae_pipeline.kernels.cpu.screening import Screened
from sae_pipeline.kernels.pattern import PADDING, AdamState, AdamStep, Gradient, Outer, Pattern
from sae_pipeline.kernels.portable import Portable

SHAPES = [(1, 1, 1), (5, 7, 3), (19, 37, 53), (9, 300, 24)]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
needs_interpreter = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="the GPU runs them for real")


@pytest.fixture(
    params=[
        "portable",
        "numba",
        *(f"screened-{each.feature}" for each in usable_instructions()),
        pytest.param("triton-interpreted", marks=needs_interpreter),
        pytest.param("portable-cuda", marks=pytest.mark.gpu),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
    ]
)
def setup(request):
    torch.manual_seed(0)
    device = "cuda" if request.param.endswith("cuda") else "cpu"
    if request.param.startswith("triton"):
        pytest.importorskip("triton")
        from sae_pipeline.kernels.cuda.backend import Cuda

        return Cuda(), device
    if request.param.startswith("screened"):
        if request.node.callspec.params.get("dtype") == torch.bfloat16:
            pytest.skip("only float32 is screened")
        return next(Screened(each) for each in usable_instructions() if each.feature in request.param), device
    return Cpu() if request.param == "numba" else Portable(), device


def sparse_matrix(rows, latents, device):
    """With an empty row, an unused latent and one that every other row uses, where there is room."""
    dense = torch.randn(rows, latents) * (torch.rand(rows, latents) < 0.3)
    dense[:, 0] = 1.5
    if rows > 2:
        dense[1], dense[:, -1] = 0, 0
    dense = dense.to(device)
    row, latent = dense.nonzero(as_tuple=True)
    return Pattern.of_entries(row, latent, rows, latents), dense[row, latent], dense.double()


def exact_inputs(rows, width, latents, dtype, device):
    """Small whole numbers, so that products are exact in either precision and full of ties."""
    x, weight, bias = (torch.randint(-2, 3, shape).float() for shape in ((rows, width), (latents, width), (latents,)))
    x[0], bias = 0, bias - 2  # a row with nothing positive
    return (x.to(device, dtype), weight.to(device, dtype), bias.to(device)), (x @ weight.T + bias).to(device)


def assert_selects_from(pattern, values, pre):
    real = values != PADDING
    assert torch.equal(values[real], pre[pattern.rows, pattern.latents][real])
    assert len((pattern.rows * pattern.size + pattern.latents)[real].unique()) == real.sum()
    assert torch.equal(torch.repeat_interleave(pattern.offsets.diff()), pattern.rows)


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance)


@DTYPES
@pytest.mark.parametrize(
    ("rows", "latents", "k"), [(1, 1, 1), (5, 7, 7), (9, 1031, 3), (4, 5000, 32), (5, 2048, 7), (3, 3000, 130)]
)
def test_top_k(setup, dtype, rows, latents, k):
    backend, device = setup
    inputs, pre = exact_inputs(rows, 11, latents, dtype, device)
    pattern, values = backend.top_k(*inputs, k)
    assert_selects_from(pattern, values, pre)
    assert torch.equal(values.view(rows, k).relu().sort(descending=True).values, pre.topk(k).values.relu())


@DTYPES
@pytest.mark.parametrize(("rows", "latents", "k"), [(1, 1, 1), (9, 1031, 3), (5, 3072, 384), (20, 40, 21)])
def test_kth_largest(setup, dtype, rows, latents, k):
    backend, device = setup
    pre = torch.randn((rows, latents), generator=torch.Generator().manual_seed(k)).to(device, dtype)
    expected = pre.double().sort(descending=True).values[:, k - 1 : k]
    assert torch.equal(backend.kth_largest(pre, k).relu().double(), expected.relu())


@DTYPES
@pytest.mark.parametrize(("rows", "latents", "k"), [(2, 3, 3), (300, 517, 2), (40, 64, 50)])
def test_batch_top_k(setup, dtype, rows, latents, k):
    backend, device = setup
    inputs, pre = exact_inputs(rows, 11, latents, dtype, device)
    pattern, values = backend.batch_top_k(*inputs, rows * k)
    assert_selects_from(pattern, values, pre)
    expected = pre.flatten().topk(rows * k).values
    assert torch.equal(values[values > 0].sort(descending=True).values, expected[expected > 0])


def test_batch_top_k_when_the_first_rows_mislead(setup):
    backend, device = setup
    x, weight = torch.randn(600, 4, device=device), torch.randn(512, 4, device=device)
    x[::9] *= 1000
    values = backend.batch_top_k(x, weight, torch.zeros(512, device=device), 30000)[1]
    close(values.sort().values, (x @ weight.T).flatten().topk(30000).values.sort().values, 1e-2)


@DTYPES
@pytest.mark.parametrize("capacity", [None, 33 * 131])
def test_positive(setup, dtype, capacity):
    backend, device = setup
    inputs, pre = exact_inputs(33, 11, 131, dtype, device)
    pattern, values = backend.positive(*inputs, capacity)
    assert_selects_from(pattern, values, pre)
    assert (values > 0).sum() == (pre > 0).sum() == (values != PADDING).sum()


@DTYPES
@pytest.mark.parametrize(("rows", "width", "latents"), SHAPES)
def test_sums(setup, dtype, rows, width, latents):
    backend, device = setup
    pattern, values, dense = sparse_matrix(rows, latents, device)
    weight, matrix = torch.randn(latents, width).to(device, dtype), torch.randn(rows, width).to(device, dtype)
    close(backend.decode(pattern, values, weight), dense @ weight.double())
    close(backend.weight_gradients(Outer(pattern, values, matrix)), dense.T @ matrix.double())
    close(backend.code_gradients(pattern, matrix, weight), (matrix.double() @ weight.double().T)[dense != 0])
    close(backend.latent_sums(pattern, values), dense.sum(0))

    bias, target = torch.randn(width, device=device), matrix.float()
    residual, errors, dots = backend.residuals(pattern, values, weight, bias, target)
    expected = dense @ weight.double() + bias - target
    close(residual, expected, 1e-4 if dtype == torch.float32 else 1e-2)
    close(errors, expected.square().sum(1))
    close(dots, (expected @ weight.double().T)[dense != 0], 1e-3)


def test_no_entries_at_all(setup):
    backend, device = setup
    x, weight = torch.ones(3, 5, device=device), torch.ones(4, 5, device=device)
    pattern, values = backend.positive(x, weight, torch.full((4,), -99.0, device=device), None)
    assert len(values) == len(backend.code_gradients(pattern, x, weight)) == 0
    assert not backend.decode(pattern, values, weight).any()
    assert not backend.weight_gradients(Outer(pattern, values, x)).any()
    assert backend.latent_sums(pattern, values).tolist() == [0] * 4


@pytest.mark.parametrize("unit_rows", [False, True])
@pytest.mark.parametrize("parts", ["outer", "dense", "outer and rows"])
def test_adam_equals_torchs(setup, unit_rows, parts):
    backend, device = setup
    weight = torch.nn.functional.normalize(torch.randn(13, 37, device=device))
    reference = weight.double().requires_grad_()
    optimizer = torch.optim.Adam([reference], 0.01, (0.9, 0.99), 1e-8)
    state = AdamState(weight, torch.zeros_like(weight), torch.zeros_like(weight), weight.bfloat16(), unit_rows)
    for step in (1, 2, 3):
        pattern, values, dense = sparse_matrix(6, 13, device)
        matrix, extra = torch.randn(6, 37, device=device), torch.randn(2, 37, device=device)
        gradient, grad = Gradient(Outer(pattern, values, matrix)), dense.T @ matrix.double()
        if parts == "dense":
            gradient = Gradient(dense=grad.float())
        elif parts == "outer and rows":
            gradient = gradient._replace(dense=extra, dense_rows=torch.tensor([2, 12], device=device))
            grad[[2, 12]] += extra
        correction = (1 - 0.99**step) ** 0.5
        backend.adam(
            state,
            gradient,
            weight.new_tensor(AdamStep(0.01 * correction / (1 - 0.9**step), 0.9, 0.99, 1e-8 * correction)),
        )
        reference.grad = grad - unit_rows * (grad * reference.data).sum(1, keepdim=True) * reference.data
        optimizer.step()
        if unit_rows:
            reference.data = torch.nn.functional.normalize(reference.data)
    close(state.weight, reference.data)
    close(state.low, state.weight, 1e-2)


def test_cpu_results_do_not_depend_on_the_number_of_threads():
    import numba

    backend, (pattern, values, _), matrix = Cpu(), sparse_matrix(200, 300, "cpu"), torch.randn(200, 70)
    many, threads = backend.weight_gradients(Outer(pattern, values, matrix)), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert torch.equal(backend.weight_gradients(Outer(pattern, values, matrix)), many)
    finally:
        numba.set_num_threads(threads)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_triton_checks_itself_and_falls_back_with_a_warning(device, monkeypatch):
    pytest.importorskip("triton")
    from sae_pipeline.kernels.cuda.backend import Cuda

    assert choice.checked_triton(torch.device(device)).name == "triton"
    monkeypatch.setattr(Cuda, "decode", lambda self, *arguments: 2 * Portable().decode(*arguments))
    with pytest.warns(RuntimeWarning, match="self-check"):
        assert choice.checked_triton(torch.device(device)).name == "portable"


def test_running_out_of_memory_is_not_remembered_as_a_failed_self_check(monkeypatch):
    pytest.importorskip("triton")
    outcomes = [torch.OutOfMemoryError("CUDA out of memory")]

    def exercise(backend, device):
        if outcomes:
            raise outcomes.pop()
        return []

    monkeypatch.setattr(choice, "_exercise", exercise)
    with pytest.raises(torch.OutOfMemoryError):
        choice.backend_for(torch.device("cuda", 99))
    assert choice.backend_for(torch.device("cuda", 99)).name == "triton"


@pytest.mark.gpu
def test_the_self_check_passes_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert choice.checked_triton(torch.device("cuda", 1)).name == "triton"


@pytest.mark.slow
def test_triton_kernels_compile_for_sm_80_and_sm_90():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "sae_pipeline_tests.kernels.compile_triton"]
    built = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    from sae_pipeline_tests.kernels.compile_triton import SIGNATURES

    assert built.stdout.split() == [f"{name}:sm_{chip}" for name in SIGNATURES for chip in (80, 90)]
