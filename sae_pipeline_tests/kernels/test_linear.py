"""The quicker linear layers, against numpy in float64."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from sae_pipeline.kernels.linear import linear
from sae_pipeline.models.linear import use_quick_linear
from sae_pipeline.models.widening import InFloat32


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.3)])
@pytest.mark.parametrize("shape", [(256,), (0, 256), (5, 256), (2, 3, 4, 256)])
@torch.no_grad()
def test_any_shape_gives_the_plain_product(shape, dtype, tolerance):
    random = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(each, generator=random).to(dtype) for each in (shape, (256, 300), (300,)))
    wanted = x.double().numpy() @ weight.double().numpy() + bias.double().numpy()
    torch.testing.assert_close(linear(x, weight.T, bias).double(), torch.from_numpy(wanted), atol=tolerance, rtol=0)


def test_a_model_keeps_its_outputs_gradients_and_weights():
    torch.manual_seed(0)
    plain = nn.Sequential(Conv1D(512, 256), nn.Linear(512, 256, bias=False))
    quick = copy.deepcopy(plain)
    use_quick_linear(quick)
    x = torch.randn((2, 7, 256), requires_grad=True)
    torch.testing.assert_close(quick.state_dict(), plain.state_dict())
    torch.testing.assert_close(*(torch.autograd.grad(model(x).square().sum(), x) for model in (quick, plain)))
    with torch.no_grad():
        torch.testing.assert_close(quick(x), plain(x))
        quick.bfloat16()
        rounded = x.bfloat16()
        with InFloat32():
            widened = quick(rounded)
        torch.testing.assert_close(widened, plain.bfloat16().float()(rounded.float()))
