"""Each architecture's sparse loss and gradients, against its paper's dense formula under plain autograd in float64."""

from itertools import pairwise

import pytest
import torch

from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.architectures.jumprelu import jump
from sae_pipeline.dictionary.auxk import aux_errors
from sae_pipeline.dictionary.base import new_sae
from sae_pipeline.dictionary.batch import Batch, Sparsity
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.kernels.deferred import Deferred
from sae_pipeline.kernels.portable import Portable

ROWS, WIDTH, LATENTS, K, COEFFICIENT, BANDWIDTH = 24, 10, 64, 3, 0.3, 0.7


def keep_top(values, k):
    return values.relu() * (values >= values.topk(k).values[..., -1:])


def step_with_kernel(z, threshold):
    """H(z - θ), with the slope in θ of a ramp that is one bandwidth wide."""
    ramp = ((z.detach() - threshold) / BANDWIDTH).clamp(-0.5, 0.5)
    return (z > threshold).double() + ramp - ramp.detach()


def dense_loss(config, p, x, target, weights):
    pre, cap = x @ p["encoder"].T + p["b_enc"], config.soft_cap

    def error(codes):
        codes = codes if cap is None else cap * torch.tanh(codes / cap)
        return (codes @ p["W_dec"] + p["b_dec"] - target).square().sum(1) @ weights

    over_batch = keep_top(pre.flatten(), K * ROWS).view_as(pre)
    match config.architecture:
        case "topk":
            return error(keep_top(pre, K))
        case "batchtopk":
            return error(over_batch)
        case "matryoshka":
            return matryoshka_loss(p, over_batch, target, weights)
        case "nested_topk":
            shares = (3, 2, 1) if config.weighting == "reverse" else (1, 1, 1)
            return sum(share * error(keep_top(pre, K << n)) for n, share in enumerate(shares)) / sum(shares)
        case "relu":
            return error(pre.relu()) + COEFFICIENT * pre.relu().sum(1).mean()
        case "gated":
            codes = (pre * p["r_mag"].exp() + p["b_jump"]).relu() * (pre > 0)
            return error(codes) + error(pre.relu()) + COEFFICIENT * pre.relu().sum(1).mean()
    step = step_with_kernel(pre, p["threshold"])
    codes = pre * step.detach() + p["threshold"].detach() * (step - step.detach())
    return error(codes) + COEFFICIENT * step.sum(1).mean()


def matryoshka_loss(p, codes, target, weights):
    """A group learns from the prefix that it ends, and from the whole. The bias and the skip go with the first."""
    parts = [codes[:, start:end] @ p["W_dec"][start:end] for start, end in pairwise((0, 2, 6, 14, 30, 64))]
    parts[0] = parts[0] + p["b_dec"] - target
    residuals = [sum(part.detach() for part in parts[:last]) + parts[last] for last in range(4)] + [sum(parts)]
    return sum(residual.square().sum(1) @ weights for residual in residuals) / 5


def batch(x, target, weights):
    places = torch.arange(LATENTS, device=x.device)
    return Batch(
        x, target, weights, Sparsity(x.new_tensor(COEFFICIENT), capacity=ROWS * LATENTS), frequency_rank=places
    )


def random_sae(config, device, wiring=None):
    torch.manual_seed(1)
    sae = new_sae(BUILT_IN[config.architecture], wiring or Wiring.sae(WIDTH), config)
    for name, parameter in sae.named_parameters():
        parameter.data = 1 + torch.rand_like(parameter) if name == "threshold" else 0.4 * torch.randn_like(parameter)
    return sae.to(device), {name: p.detach().to(device).double().requires_grad_() for name, p in sae.named_parameters()}


@pytest.fixture(params=["numba", "portable", "deferred", pytest.param("cuda", marks=pytest.mark.gpu)])
def mode(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(ops, "backend_for", lambda device: Portable())
    return request.param


def assert_same_gradients(sae, deferred, reference):
    for name, parameter in sae.named_parameters():
        found = (
            backend_for(parameter.device).formed(deferred[name].take(), parameter)
            if name in deferred
            else parameter.grad
        )
        if reference[name].grad is not None:
            assert reference[name].grad.any()
            torch.testing.assert_close(found.double(), reference[name].grad, rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        *({"architecture": name} for name in ARCHITECTURES),
        {"architecture": "nested_topk", "weighting": "reverse"},
        {"architecture": "nested_topk", "soft_cap": 1.5},
        {"architecture": "topk", "soft_cap": 1.5},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_sparse_gradients_equal_dense_autograds(settings, mode):
    extra = {"bandwidth": BANDWIDTH} if settings["architecture"] == "jumprelu" else {}
    config, device = Training(latents=LATENTS, k=K, **settings, **extra), "cuda" if mode == "cuda" else "cpu"
    sae, reference = random_sae(config, device)
    names = ("encoder", "W_dec") if mode in ("deferred", "cuda") else ()
    deferred = {name: Deferred(getattr(sae, name), torch.float32) for name in names}
    x, target, weights = (
        each.to(device) for each in (torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH), torch.rand(ROWS) / ROWS)
    )

    loss = sae.loss(batch(x, target, weights))
    expected = dense_loss(config, reference, x.double(), target.double(), weights.double())
    loss.total.backward()
    expected.backward()

    assert loss.total.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(sae, deferred, reference)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_skip_transcoders_gradients_equal_dense_autograds(architecture, mode):
    extra = {"bandwidth": BANDWIDTH} if architecture == "jumprelu" else {}
    config = Training(architecture=architecture, latents=LATENTS, k=K, skip=True, **extra)
    device = "cuda" if mode == "cuda" else "cpu"
    sae, p = random_sae(config, device, Wiring.transcoder(WIDTH, 7))
    names = ("encoder", "W_dec") if mode in ("deferred", "cuda") else ()
    deferred = {name: Deferred(getattr(sae, name), torch.float32) for name in names}
    x, y, weights = (
        each.to(device) for each in (torch.randn(ROWS, WIDTH), torch.randn(ROWS, 7), torch.rand(ROWS) / ROWS)
    )

    left = ops.subtract_skip(y, x, sae.W_skip)
    sae.loss(batch(x, left, weights)).total.backward()
    dense_loss(config, p, x.double(), y.double() - x.double() @ p["W_skip"].T, weights.double()).backward()
    assert p["W_skip"].grad.any()
    assert_same_gradients(sae, deferred, p)


def test_a_skips_gradient_from_some_rows_stands_for_all():
    """Here each row is there three times."""
    x, y = (torch.randn(5, width).repeat_interleave(3, 0) for width in (WIDTH, 7))
    weight = torch.randn(7, WIDTH, requires_grad=True)
    losses = (ops.subtract_skip(y, x, weight, slice(None, None, 3)), y - x @ weight.T)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), weight)[0] for each in losses), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("architecture", ["topk", "relu", "matryoshka"])
def test_ranked_and_scaled_gradients_equal_dense_autograds(architecture, mode):
    device = "cuda" if mode == "cuda" else "cpu"
    sae, p = random_sae(Training(architecture=architecture, latents=LATENTS, k=K), device)
    names = ("encoder", "W_dec") if mode in ("deferred", "cuda") else ()
    deferred = {name: Deferred(getattr(sae, name), torch.float32) for name in names}
    x, target, weights, scales = (torch.rand(ROWS, *shape).to(device) for shape in ([WIDTH], [WIDTH], [], []))
    places, prefixes = torch.randperm(LATENTS).to(device), torch.randint(LATENTS + 1, (ROWS,)).to(device)
    given = target.clone().requires_grad_()
    target = learning = target.double().requires_grad_()
    batch = Batch(x, given, weights, Sparsity(x.new_tensor(COEFFICIENT), capacity=ROWS * LATENTS, k=2 * K))
    batch.scales, batch.frequency_rank, batch.prefixes = scales, places, prefixes

    def error(rebuilt):
        return (rebuilt - target).square().sum(1) @ weights.double()

    pre = x.double() @ p["encoder"].T + p["b_enc"]
    if architecture == "matryoshka":
        codes, ends = keep_top(pre.flatten(), 2 * K * ROWS).view_as(pre), (0, 2, 6, 14, 30, 64)
        parts = [codes * ((places >= low) & (places < high)) @ p["W_dec"] for low, high in pairwise(ends)]
        parts[0] = parts[0] + p["b_dec"] + target.detach() - target  # a skip goes with the first group
        target = target.detach()
        inner = sum(error(parts[at] + sum(part.detach() for part in parts[:at])) for at in range(4))
        expected = (inner + error(sum(parts))) / 5
    else:
        codes = keep_top(pre, K) if architecture == "topk" else pre.relu()
        expected = error(codes * (places < prefixes[:, None]) @ p["W_dec"] + p["b_dec"])
        expected = expected + (architecture == "relu") * COEFFICIENT * (codes.sum(1) * scales).mean()
    loss = sae.loss(batch).total
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(given.grad.double(), learning.grad, rtol=1e-4, atol=1e-4)
    assert_same_gradients(sae, deferred, p)


@pytest.mark.parametrize("count", [3, 40])
def test_auxk_is_the_top_half_width_of_dead_latents(count):
    sae, p = random_sae(Training(latents=LATENTS, k=K), "cpu")
    deferred = {name: Deferred(getattr(sae, name), torch.float32) for name in ("encoder", "W_dec")}
    dead, x, residual = torch.randperm(LATENTS)[:count], torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)
    padded = torch.cat([dead, torch.tensor([n for n in range(LATENTS) if n not in dead][:4])])
    aux_errors(sae, padded, torch.arange(count + 4) < count, count + 4, x, residual).sum().backward()
    pre = (x.double() @ p["encoder"].T + p["b_enc"])[:, dead]
    (keep_top(pre, min(count, WIDTH // 2)) @ p["W_dec"][dead] + residual).square().sum().backward()
    assert_same_gradients(sae, deferred, p)


def test_jump_has_the_straight_through_gradients():
    z, threshold = torch.tensor([0.5, 1.9, 2.1, 3.0], requires_grad=True), torch.full((4,), 2.0, requires_grad=True)
    values, steps = jump(z, threshold, 0.5)
    of_values = torch.autograd.grad(values.sum(), (z, threshold), retain_graph=True)
    of_steps = torch.autograd.grad(steps.sum(), (z, threshold))
    assert [each.tolist() for each in of_values] == [[0, 0, 1, 1], [0, -4, -4, 0]]
    assert [each.tolist() for each in of_steps] == [[0, 0, 0, 0], [0, -2, -2, 0]]
